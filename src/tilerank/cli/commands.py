"""The program, with its commands under their headings."""

import click

from tilerank.cli import compression, jobs, linalg, matrices, models, similarity
from tilerank.cli.help import Group

_SECTIONS: dict[str, list[click.Command]] = {
    "Files and pictures": [
        matrices.info,
        matrices.convert,
        matrices.random,
        matrices.verify,
        matrices.plot,
    ],
    "Multiply and compare": [matrices.matmul, similarity.similarity, similarity.similarity_map],
    "Decompose and solve": [
        linalg.svd,
        linalg.pca,
        linalg.eigh,
        linalg.lstsq,
        linalg.cholesky,
        linalg.solve,
    ],
    "Compress": [compression.compress, models.model],
    "Jobs and machines": [jobs.status, jobs.cancel, jobs.doctor, jobs.demo],
}


@click.group(
    cls=Group,
    sections=_SECTIONS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="`tilerank COMMAND --help` gives an example and the options. The exit status is 0 if "
    "the command succeeded, 1 if it failed, 2 if it refused its input, and 130 if interrupted.",
)
@click.version_option(package_name="tilerank", message="tilerank %(version)s")
def tilerank() -> None:
    """Linear algebra on matrices larger than memory, under a hard memory limit.

    A matrix is a Zarr store or a file: .npy, .npz, HDF5, AnnData, MATLAB, Parquet, PLINK, CSV and
    others. It lies at a path or a URL such as s3://. A folder, a quoted glob or a list such as
    a.npy,b.npy stacks its files by rows. An output is whole or absent, and the same command resumes
    an interrupted job.
    """
