"""Numbers and reasons as text, for the pages and the charts."""


def format_significant(value: float, digits: int = 3) -> str:
    return f"{float(f'{value:.{digits}g}'):,g}"


def format_reason(name: str, reason: str, value: float | None, unit: str) -> str:
    if name in ("age_years", "gestation_weeks", "birth_weight_g"):
        return reason  # their exact values could identify the patient
    if name in ("sex", "race", "unit_type", "ventilated", "had_icu") or reason.endswith(", measured so far"):
        return f"{reason}: {'yes' if value else 'no'}"
    if "number of measurements" in reason and value is not None and not unit:
        subject, _, window = reason.partition("number of measurements")
        return f"{subject}measured {value:g} time{'s' * (value != 1)}{window}"
    return f"{reason}: none" if value is None else f"{reason}: {format_significant(value)} {unit}".strip()
