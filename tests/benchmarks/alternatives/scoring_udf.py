"""CI-M's scores through Spark's `predict_batch_udf`, from the stored weights, with a model for each period.

One UDF holds all periods' models and routes rows to them: a UDF for each period would scan the table once for each.
It works in single precision, as inference usually does.
"""

import inspect

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import functions as sql
from pyspark.sql.functions import col, lit
from pyspark.sql.types import DoubleType

AGE_LIMITS = np.array([7 / 365.25, 28 / 365.25, 90 / 365.25, 1, 2, 3, 8, 12, 22])
STATISTICS = ("count", "mean", "sd", "min", "max")


def run(spark, features, stored, study, target):
    parts = stored.fit.parts
    fitted, layers = parts.get("inputs"), parts.get_list("network")
    calibration = parts.get("spline") | parts.get("calibration")
    columns = {name: col(name) for name in ("period", "age_years", "ventilated", "had_icu", "drug_classes")}
    # Lists are slow to reach pandas, so two are concatenated.
    columns["drugs"] = sql.concat("drug_hours", col("drug_periods").cast("array<float>"))
    for name, values in fitted["categories"].items():
        columns |= {f"{name}={value}": col(name).eqNullSafe(value) for value in values}
    columns |= {
        f"{name}_{statistic}": col(f"{name}_{statistic}") for name in fitted["variables"] for statistic in STATISTICS
    }
    names = list(columns)

    def make_predict():
        def predict(*arrays):
            rows = dict(zip(names, arrays, strict=True))
            period = np.minimum(rows["period"], len(layers[0]))
            index = _compute_index(layers, _build_inputs(fitted, rows, period, len(layers[0])), period)
            return _compute_risk(index, rows, period, **calibration)

        # Spark counts the parameters to see whether to pass the columns separately.
        positional = inspect.Parameter.POSITIONAL_ONLY
        predict.__signature__ = inspect.Signature([inspect.Parameter(f"_{n}", positional) for n in range(len(names))])
        return predict

    risk = predict_batch_udf(
        make_predict, return_type=DoubleType(), batch_size=10_000, input_tensor_shapes=[None] * len(names)
    )
    rows = spark.read.format("delta").load(str(features))
    rows = rows.where((col("age_years") < study.cohort.under_years) & ~col("had_nicu"))
    digest = sql.sha2(sql.concat(lit(f"test:{study.split.seed}:"), "patient_id"), 256)
    is_test = sql.conv(digest.substr(1, 8), 16, 10).cast("long") / 2**32 < study.split.test_share
    scores = rows.select(
        lit(stored.name).alias("model"),
        lit(stored.version).alias("model_version"),
        *("hospital_id", "patient_id", "stay_id", "hours", "period"),
        sql.timestamp_add("second", sql.round(col("hours") * 3600).cast("int"), "started_at").alias("scored_for"),
        risk(*columns.values()).alias("risk"),
        sql.when(is_test, "test").otherwise("train").alias("split"),
        (col("complete") & col("had_icu")).alias("in_cohort"),
    ).withColumn("alert", col("risk") >= stored.fit.alert_threshold)
    scores.write.format("delta").mode("overwrite").save(str(target))


def _build_inputs(fitted, rows, period, last_period):
    """Return the input matrix, of shape [row, input]."""
    age = rows["age_years"]
    age_class = np.where(np.isnan(age), len(AGE_LIMITS) + 1, np.digitize(age, AGE_LIMITS))
    columns = [np.log(period), rows["ventilated"], np.nan_to_num(age), np.log(np.nan_to_num(age) + 0.05)]
    columns += [np.isnan(age), *(values for name, values in rows.items() if "=" in name)]
    medians = fitted["medians"].T.astype(np.float32)
    for name, median, offset in zip(fitted["variables"], medians, fitted["log_offset"].tolist(), strict=True):
        count, mean, sd, low, high = (rows[f"{name}_{statistic}"] for statistic in STATISTICS)
        if not np.isnan(offset):
            sd = sd / (abs(mean) + offset)
            median, mean, low, high = (np.log(np.maximum(values, 0) + offset) for values in (median, mean, low, high))
        median, unmeasured = median[age_class], np.isnan(mean)
        levels = (np.sqrt(sd), mean - median, low - median, high - median)
        columns += [np.log1p(count), unmeasured, *(np.where(unmeasured, 0, values) for values in levels)]
    centre, scale = (fitted[name].astype(np.float32) for name in ("centre", "scale"))
    inputs = np.zeros((len(period), len(centre) + 3 * len(fitted["drug_classes"])), np.float32)
    inputs[:, : len(centre)] = np.clip((np.array(columns, np.float32).T - centre) * scale, -4, 4)

    classes = pa.array(rows["drug_classes"], pa.list_(pa.string()))
    drug = pc.index_in(classes.flatten(), pa.array(fitted["drug_classes"])).fill_null(-1).to_numpy()
    offsets, drug_values, item = classes.offsets.to_numpy(), np.concatenate(rows["drugs"]), np.flatnonzero(drug >= 0)
    row = np.repeat(np.arange(len(period)), np.diff(offsets))[item]
    hours, periods, column = (
        drug_values[item + offsets[row]],
        drug_values[item + offsets[row + 1]],
        len(centre) + 3 * drug[item],
    )
    inputs[row, column] = np.log1p(hours) / 2
    inputs[row, column + 1] = np.log1p(np.minimum(periods, last_period)) / 2
    inputs[row, column + 2] = periods / rows["period"][row]
    return inputs


def _compute_index(layers, inputs, period):
    """The mean over the folds' networks of each row's period."""
    index = np.empty(len(period))
    for current_period in np.unique(period):
        rows, (first, bias, *later) = (
            np.flatnonzero(period == current_period),
            (layer[current_period - 1] for layer in layers),
        )
        units = (inputs[rows] @ first).reshape(len(rows), len(bias), -1).swapaxes(0, 1) + bias
        for weight, bias in zip(later[::2], later[1::2], strict=True):
            units = np.maximum(units, 0) @ weight + bias
        index[rows] = units[..., 0].mean(axis=0)
    return index


def _compute_risk(index, rows, period, standard, knots, mixing, coefficients):
    z, time = (index - standard[0]) / standard[1], np.log(period) - 2
    distance = abs(z[:, None] - knots)
    linear_terms = [np.ones_like(z), z, rows["ventilated"], rows["had_icu"], time, time**2, time * z]
    design = np.column_stack([*linear_terms, (distance * distance * distance / 12) @ mixing])
    return 1 / (1 + np.exp(-(design * coefficients[period - 1]).sum(axis=1)))
