"""A result that is a Zarr group of arrays, with their labels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilerank.pipelines.engine.job import JobContext
from tilerank.pipelines.engine.stage import Stage
from tilerank.storage.fs.paths import Place
from tilerank.storage.stores.group import FORMAT_VERSION, write_group
from tilerank.storage.stores.labels import write_labels
from tilerank.storage.stores.sparse import Labels, label_fields


def publish_group(
    job: JobContext,
    stages: Mapping[str, Stage],
    fields: Mapping[str, Any],
    labels: Labels | Mapping[str, Labels],
) -> Place:
    """Run the plan's last stages into a group, and return its folder, which is to be published.

    `labels` are those of the matrix that the group stands for, or those of each array by name.
    """
    folder, manifests = job.publish(stages)
    if isinstance(labels, Mapping):
        for name, own in labels.items():
            manifests[name] = replace(manifests[name], labels=write_labels(folder / name, own))
    else:
        fields = {**fields, **label_fields(folder, fields["kind"], labels)}
    write_group(folder, {"format": FORMAT_VERSION, **fields}, manifests)
    return folder.path
