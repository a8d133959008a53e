"""Beyond one machine: tensors as Dask arrays, and a Dask cluster in place of the local threads.

    table = tfless.dask.array("s3://bucket/model.ckpt", "embeddings")

    with tfless.dask.Cluster("tcp://scheduler:8786") as cluster:
        report = tfless.stats("s3://bucket/model.ckpt", mapper=cluster)

Files travel as references, so every worker must be able to open the same path or URL.
"""

from tfless.dask.chunked import array, arrays
from tfless.dask.cluster import Cluster

__all__ = ["Cluster", "array", "arrays"]
