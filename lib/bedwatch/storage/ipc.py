"""Arrow tables as compressed bytes, for spills, shuffles and exports."""

import pyarrow as pa

_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def serialize_rows(rows: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema, options=_WRITE_OPTIONS) as stream:
        stream.write(rows)
    return sink.getvalue()


def deserialize_rows(content: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(content, options=_READ_OPTIONS).read_all()
