"""Where a store's tables are, as Spark names them."""

from dataclasses import dataclass

from bedwatch.schemas import STATE_TABLES
from bedwatch.storage.spark_frames import quote_identifier, quote_schema_name


def get_relative_path(name: str) -> str:
    return f"{'ledger' if name in STATE_TABLES else 'tables'}/{name}"


@dataclass(frozen=True)
class TableLocation:
    catalog: str | None = None
    """`schema` or `catalog.schema`."""
    table_root: str | None = None
    """Otherwise, the URI of the directory that holds `tables/` and `ledger/`."""

    def get_uri(self, name: str) -> str:
        root = str(self.table_root).rstrip("/").replace("s3://", "s3a://", 1)
        return f"{root}/{get_relative_path(name)}"

    def get_identifier(self, name: str) -> str:
        if not self.catalog:
            return f"delta.{quote_identifier(self.get_uri(name))}"
        return f"{quote_schema_name(self.catalog)}.{quote_identifier('ledger_' * (name in STATE_TABLES) + name)}"
