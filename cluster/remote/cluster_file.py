"""A cluster that a YAML or JSON file describes (docs/clusters.md)."""

import inspect
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

import dask.config
import yaml
from distributed import (
    Adaptive,
    Client,
    LocalCluster,
    Nanny,
    Scheduler,
    SpecCluster,
    Status,
    Worker,
)

from tilerank.cluster.remote.launch import LOOPBACK, default_dashboard, start
from tilerank.cluster.streams import say
from tilerank.decoding import file_text
from tilerank.errors import ArgumentError, FormatError, NotFoundError
from tilerank.units import MiB

_FIELDS = {"class": str, "options": dict, "workers": int, "adapt": dict}
_WANTED = {str: "a name", dict: "a mapping", list: "a list", int: "a whole number from 1 up"}


@dataclass(frozen=True)
class ClusterFile:
    kind: Any
    options: dict[str, Any]
    workers: int | None
    adapt: dict[str, Any] | None

    @staticmethod
    def read(path: str) -> "ClusterFile":
        fields = _fields(path)
        if "workers" in fields and "adapt" in fields:
            raise FormatError(f"{path} has both workers and adapt. Keep one.")
        kind = _cluster_class(fields["class"], path)
        _check_names(fields, kind, path)
        return ClusterFile(
            kind, fields.get("options", {}), fields.get("workers"), fields.get("adapt")
        )

    def start(self, quiet: bool) -> Client:
        options = self._on_loopback()
        if options.get("scheduler_options", {}).get("host") == LOOPBACK and not quiet:
            say(
                "The scheduler listens on loopback, so only workers on this host can join. For "
                "others, name an interface in the cluster file."
            )
        client = start(lambda: self.kind(**options), quiet)
        cluster: Any = client.cluster
        try:
            if self.workers or not cluster.plan:  # A job is waiting, so one is wanted in any case.
                with _unlogged():
                    cluster.scale(self.workers or 1)
                    cluster.sync(_started, cluster)
            if self.adapt is not None:
                cluster.adapt(**self.adapt)
        except Exception as error:  # Each kind of cluster has errors of its own.
            with suppress(Exception), _unlogged():
                client.close()
            problem = str(error).rpartition("stderr:")[2].strip().rstrip(".")
            raise ArgumentError(
                f"The cluster cannot get workers: {problem}. Check the cluster file."
            ) from None
        return client

    def _on_loopback(self) -> dict[str, Any]:
        """The options, with loopback for each listener that has not been given an address."""
        options, takes = dict(self.options), _parameters(self.kind)
        if "scheduler_options" in takes:
            name = getattr(getattr(self.kind, "job_cls", None), "config_name", None)
            settings = dask.config.get(f"jobqueue.{options.get('config_name', name)}", {})
            given = options.get("scheduler_options") or settings.get("scheduler-options") or {}
            listening = options["scheduler_options"] = dict(given)
            placed = options.get("interface") or settings.get("interface")
        elif "dashboard_address" in takes:
            listening, placed = options, None
            if options.get("processes") is False and "security" not in options:
                options.setdefault("protocol", "tcp")  # Its default, inproc, takes no host.
        else:
            return options
        listening.setdefault("dashboard_address", default_dashboard())
        ours = ["--dashboard-address", f"{LOOPBACK}:0"]
        if not (placed or {"host", "interface", "ip"} & listening.keys()):
            listening["host"] = LOOPBACK
            ours += ["--host", LOOPBACK]
        if hasattr(self.kind, "job_cls"):  # A queue's workers would listen everywhere.
            more = options.get("worker_extra_args") or settings.get("worker-extra-args") or []
            options["worker_extra_args"] = [*ours, *more]
        return options


async def _started(cluster: Any) -> None:
    """Raises if a queue refuses a job, which Dask would only log."""
    try:
        await cluster
        for worker in list(cluster.workers.values()) if isinstance(cluster, SpecCluster) else ():
            await worker
    except Exception:
        for name, worker in list(getattr(cluster, "workers", {}).items()):
            if worker.status == Status.created:  # Cancelling it would fail, and leave the others.
                cluster.workers.pop(name).status = Status.failed
        raise


@contextmanager
def _unlogged() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


class _Loader(yaml.SafeLoader):
    """Keeps as text what YAML would alter: it reads 4:00:00 as 14400, which Slurm would take for
    minutes, the account 0123 as 83, and the reservation 2026-12-01 as a date."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        is_text = re.search(r":|^0\d+$|^\d{4}_\d\d(_|$)", node.value)
        return node.value if is_text else yaml.SafeLoader.yaml_constructors[node.tag](self, node)


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _fields(path: str) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MiB + 1)
        if len(data) > MiB:
            raise yaml.YAMLError("it is larger than the limit of 1 MiB")
        text = file_text(data)
        is_json = text.lstrip().startswith("{")  # It may be indented with tabs, which YAML forbids.
        fields = yaml.load(text.replace("\t", " ") if is_json else text, _Loader)
    except OSError as error:
        raise NotFoundError(f"Cannot read the cluster file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, KeyError, RecursionError) as error:
        # Without the line's own text, which may hold a credential.
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", error)
        raise FormatError(f"{path}{where} is not YAML or JSON: {problem}. Correct it.") from None
    if not isinstance(fields, dict) or "class" not in fields:
        raise FormatError(
            f"{path} names no cluster class. Add one, as in `class: dask_jobqueue.SLURMCluster`."
        )
    fields = {name: value for name, value in fields.items() if value is not None or name == "class"}
    for name, value in fields.items():
        if name not in _FIELDS:
            raise FormatError(
                f"{path} has an unknown field {name!r}. Use {', '.join(_FIELDS)}; the class's own "
                "arguments go under options."
            )
        if type(value) is not _FIELDS[name] or (isinstance(value, int) and value < 1):
            raise FormatError(f"In {path}, {name} must be {_WANTED[_FIELDS[name]]}. Correct it.")
    for name, kind in (("scheduler_options", dict), ("worker_extra_args", list)):
        if not isinstance(fields.get("options", {}).get(name), kind | None):
            raise FormatError(f"In {path}, {name} must be {_WANTED[kind]}. Correct it.")
    for name in ("minimum", "maximum", "minimum_jobs", "maximum_jobs"):
        if not isinstance(fields.get("adapt", {}).get(name), int | float | None):
            raise FormatError(f"In {path}, {name} must be a number. Correct it.")
    return fields


def _cluster_class(name: str, path: str) -> Any:
    module, _, member = name.replace(":", ".").rpartition(".")
    if not all(map(str.isidentifier, module.split("."))) or not member.endswith("Cluster"):
        raise FormatError(
            f"In {path}, {name!r} is not a Dask cluster class. Give its module and name, as in "
            "dask_jobqueue.SLURMCluster."
        )
    try:
        return getattr(import_module(module), member)
    except Exception as error:  # Importing a module runs its code.
        raise ArgumentError(
            f"Cannot load {name}, which {path} names: {error}. Check the name, and install its "
            "package."
        ) from None


def _check_names(fields: dict[str, Any], kind: Any, path: str) -> None:
    """Dask passes a name that it does not know on to workers or to a timer, where it fails late
    or unseen. The names are checked for the classes whose way of passing them on is known."""
    takers: dict[str, list[Any]] = {}
    if hasattr(kind, "job_cls"):
        takers["options"] = [kind, kind.job_cls]
    elif kind is LocalCluster:
        takers["options"] = [kind, Nanny, Worker]
    if takers:
        adapters = [vars(base)["adapt"] for base in kind.__mro__ if "adapt" in vars(base)]
        takers["adapt"] = [*adapters, Adaptive, Scheduler.workers_to_close]
    for field, functions in takers.items():
        known = set().union(*map(_parameters, functions)) - {"self", "args", "kwargs"}
        for name in fields.get(field, {}):
            if name not in known:
                close = get_close_matches(str(name), known, 1)
                remedy = f"Did you mean {close[0]!r}?" if close else "Remove it."
                raise FormatError(
                    f"In {path}, {kind.__name__} takes no {name!r} under {field}. {remedy}"
                )


def _parameters(kind: Any) -> set[str]:
    """Return the parameter names of a function, or of a class and all its base classes."""
    makers = (
        [vars(base).get("__init__") for base in kind.__mro__[:-1]]
        if inspect.isclass(kind)
        else [kind]
    )
    return {name for maker in filter(None, makers) for name in inspect.signature(maker).parameters}
