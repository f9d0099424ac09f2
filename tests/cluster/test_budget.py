from types import SimpleNamespace

import psutil
import pytest

from tilerank.cluster import budget, ulimits
from tilerank.errors import ProcessLimitError
from tilerank.units import GiB, MiB


def test_limits_of_enclosing_control_groups_count(tmp_path):
    for name, text in {
        "job/memory.max": "1000",
        "job/step/memory.max": "max",
        "memory/old/memory.limit_in_bytes": "2000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text("4:memory:/old\n3:cpu:/old\n0::/job/step\n")
    assert sorted(budget._container_limits(tmp_path, tmp_path / "cgroup")) == [1000, 2000]


@pytest.mark.parametrize(
    ("available", "container", "limit"),
    [(23 * GiB, [], 4 * GiB), (23 * GiB, [3 * GiB], 512 * MiB), (300 * MiB, [], 256 * MiB)],
)
def test_default_limit(monkeypatch, available, container, limit):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
    monkeypatch.setattr(budget, "_container_limits", lambda: container)
    assert budget.default_limit() == limit


def test_a_control_group_s_limit_on_threads_is_named(tmp_path, monkeypatch):
    (tmp_path / "pids.max").write_text("12\n")
    (tmp_path / "pids.current").write_text("12\n")
    monkeypatch.setattr(ulimits, "control_groups", lambda controller: [tmp_path])
    advice = r"pids.max 12 is too low .* Raise it to cgroup pids.max \d{3}"
    with pytest.raises(ProcessLimitError, match=advice), ulimits.limits_explained():
        raise RuntimeError("can't start new thread")


def test_the_interpreter_counts_only_for_a_whole_process():
    assert budget.local_resources(4 * GiB, 2).baseline == 0
    with budget.whole_process():
        assert budget.local_resources(4 * GiB, 2).baseline >= psutil.Process().memory_info().rss
