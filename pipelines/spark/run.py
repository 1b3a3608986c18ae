"""Add a click probability to each row of a Spark frame.

    spark-submit pipelines/spark/run.py model.ctr rows.parquet scored.parquet

Install the same version of ctr-stack on every executor. Rows travel as Arrow, so long ids stay exact.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyspark import SparkFiles
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import DoubleType, StructField, StructType

import ctr


def with_probability(frame: DataFrame, model_path: str) -> DataFrame:
    """Return the frame with a further column, `probability`."""
    frame.sparkSession.sparkContext.addFile(model_path)
    file_name = Path(model_path).name

    def score(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        model = ctr.load(SparkFiles.get(file_name), scoring_only=True)
        for batch in batches:
            yield batch.append_column("probability", pa.array(model.predict(batch, threads=1)))

    def score_together(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if held := list(batches):
            yield from score(pa.Table.from_batches(held).combine_chunks().to_batches())

    schema = StructType([*frame.schema, StructField("probability", DoubleType())])
    if slate := ctr.load(model_path, scoring_only=True).schema.slate:
        # The rows of a slate are compared with each other, so one call must see all of them.
        return frame.repartition(slate).mapInArrow(score_together, schema)
    return frame.mapInArrow(score, schema)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "rows", "output"):
        parser.add_argument(name)
    options = parser.parse_args()

    with SparkSession.builder.appName("ctr").getOrCreate() as spark:
        with_probability(spark.read.parquet(options.rows), options.model).write.parquet(options.output)


if __name__ == "__main__":
    main()
