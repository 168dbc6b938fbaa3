"""A pandas reference for the period features, from the data available at each period's end. Uses no bedwatch code."""

import math

import pandas as pd


def compute_reference_features(results, orders, length, hours, variables):
    """Times are in minutes. `results` and `orders` are data frames; `length` is None for an open stay."""
    period_minutes = hours * 60
    follow_up_minutes = length if length is not None else max([0, *results.available, *orders.available])
    rows, exposure_counts = [], {}
    for period in range(1, max(1, math.ceil(follow_up_minutes / period_minutes)) + 1):
        period_end = min(period * period_minutes, follow_up_minutes)
        period_start = (period - 1) * period_minutes
        row = {"period": period, "hours": period_end / 60}
        for variable in variables:
            reported = results[(results.variable == variable) & (results.available <= period_end)]
            values = (reported if period == 1 else reported[reported.available > period_start]).value
            last = reported.sort_values(["observed", "available", "value"]).value.iloc[-1] if len(reported) else None
            if len(values):
                statistics = [
                    len(values),
                    values.mean(),
                    values.std() if len(values) > 1 else 0,
                    values.min(),
                    values.max(),
                ]
            else:
                statistics = [0, last, 0, last, last]
            names = (f"{variable}_{name}" for name in ("count", "mean", "sd", "min", "max", "last"))
            row.update(zip(names, [*statistics, last], strict=True))

        minutes_by_class = {}
        for order in orders[orders.available <= period_end].itertuples():
            is_stopped = pd.notna(order.stop) and order.stop <= period_end
            if is_stopped and order.stop > order.start:
                end = order.stop
            else:
                end = period_end if order.ongoing and not is_stopped else order.start + 60
            active_minutes = set(range(order.start, int(end))) & set(range(period_start, period_end))
            minutes_by_class.setdefault(order.drug_class, {}).setdefault(order.drug, set()).update(active_minutes)
        drug_hours = {name: sum(map(len, drugs.values())) / 60 for name, drugs in minutes_by_class.items()}
        for name in [name for name, total in drug_hours.items() if total]:
            exposure_counts[name] = exposure_counts.get(name, 0) + 1
        row["drugs"] = {name: (drug_hours[name], count, count / period) for name, count in exposure_counts.items()}
        row["ventilated"] = bool(
            ((results.variable == "peep") & (results.value > 0) & (results.available <= period_end)).any()
        )
        rows.append(row)
    return rows
