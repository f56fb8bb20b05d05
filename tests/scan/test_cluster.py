"""Real worker processes give exactly what one machine gives."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import unbraid as ub
from tests.scan.files import SMALL_BATCH_BYTES, write_files
from tests.scan.irregular import GENERATORS
from tests.scan.test_paths import assert_same_stream
from unbraid._scan.executors import connect_client, start_local_cluster
from unbraid.cli import run


@pytest.fixture(scope="module")
def cluster():
    """The address and the process of `unbraid cluster`."""
    command = [Path(sys.executable).with_name("unbraid"), "cluster", "--workers", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            children = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=5)[1])


def serialize_model(model, directory):
    model.save(directory / "model.json")
    return (directory / "model.json").read_text()


def test_the_cluster_listens_only_on_loopback(cluster):
    _, process = cluster
    sockets = [each for one in [process, *process.children(recursive=True)] for each in one.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


@pytest.mark.parametrize("scenario", ["merged files", "files with cases"])
def test_each_command_prints_and_writes_the_same_whole_by_batches_and_on_workers(
    scenario, cluster, tmp_path, capsys, monkeypatch
):
    paths, arguments = write_files(scenario, tmp_path)
    model, rows, normal = (tmp_path / name for name in ("model.json", "rows.csv", "normal.json"))
    ub.baseline(ub.read(paths, **arguments), false_alarms=0.05).save(normal)
    monkeypatch.setattr("unbraid._scan.BATCH_BYTES", SMALL_BATCH_BYTES)

    def run_command(*arguments):
        status = run([*map(str, arguments), *map(str, paths), "--json", "-o", str(rows)])
        return status, json.loads(capsys.readouterr().out), rows.read_text().splitlines(), model.read_text()

    commands = (
        [["fit", "--save", model, "--case", "user"]] if arguments else [["split", "--save", model], ["score", model]]
    )
    for command in *commands, ["check", normal]:
        whole, on_workers = run_command(*command), run_command(*command, "--scheduler", cluster[0])
        with monkeypatch.context() as patch:
            patch.setattr("unbraid._scan.LARGE_INPUT_BYTES", 1)
            assert run_command(*command) == on_workers
        for total in {"bits", "bits_per_event"} & set(whole[1]):  # Sums of floats depend on the partition boundaries.
            whole[1][total] = pytest.approx(whole[1][total], rel=1e-12)
        assert on_workers == whole


@pytest.mark.parametrize("name", ["table.csv", "records.jsonl", "app.log"])
def test_irregular_files_give_the_events_of_a_whole_read(name, cluster, saved):
    content, arguments = GENERATORS[name](np.random.default_rng(0), 240)
    path = saved(content, name)
    with connect_client(cluster[0]) as client:
        scan = ub.scan(path, client=client, batch_bytes=len(content) // 5, **arguments)
        assert_same_stream(scan, ub.read(path, **arguments))


def test_an_error_on_a_worker_names_its_line(cluster, tmp_path):
    (path,), _ = write_files("sorted", tmp_path)
    path.write_text(path.read_text() + "yesterday,e1,u1\n")
    with connect_client(cluster[0]) as client, pytest.raises(ub.InputError, match="line 4,002"):
        ub.scan(path, client=client, batch_bytes=SMALL_BATCH_BYTES)


def test_a_worker_that_is_killed_in_mid_run_changes_nothing(cluster, tmp_path):
    paths, _ = write_files("merged files", tmp_path, row_count=6000)
    expected = serialize_model(ub.split(paths), tmp_path)
    with connect_client(cluster[0]) as client:
        pids, killed = client.run(os.getpid), []

        def kill_a_worker_that_holds_batches():
            while not killed:
                for worker in (worker for worker, keys in client.has_what().items() if len(keys) > 3):
                    killed.append(psutil.Process(pids[worker]))
                    return killed[0].kill()

        (killer := threading.Thread(target=kill_a_worker_that_holds_batches, daemon=True)).start()
        scan = ub.scan(paths, client=client, batch_bytes=SMALL_BATCH_BYTES)
        assert killed
        killer.join()
        assert serialize_model(ub.split(scan), tmp_path) == expected


def test_local_only_options_are_rejected_before_connecting(cluster, tmp_path, capsys):
    (path,), _ = write_files("sorted", tmp_path)
    for options in ["--method", "tests"], ["--parts", str(tmp_path / "parts")], ["-o", str(tmp_path / "rows.xes")]:
        assert run(["split", str(path), "--scheduler", cluster[0], *options]) == 2
        assert "needs all events in one process" in capsys.readouterr().err


def test_bad_arguments_are_rejected(tmp_path):
    with pytest.raises(ub.InputError, match="one worker or more"), start_local_cluster(0):
        pass
    with pytest.raises(ub.InputError, match="Pass a dask"):
        ub.scan(write_files("sorted", tmp_path)[0], client=object())
