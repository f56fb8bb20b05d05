"""Record a second stack on loopback: HAProxy, a Node.js API, Mosquitto, an MQTT consumer and a periodic job.

`python benchmarks/telemetry_stack/record.py DIRECTORY` takes six minutes, and needs `haproxy`, `node`, `mosquitto` and
its clients on PATH. It writes `DIRECTORY/stack` in the layout that `benchmarks.stack` reads.
"""

import gzip
import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

RUN_SECONDS = 120
REQUESTS_PER_SECOND = 10
FAULTS = [
    ("errors", 12, 26),
    ("cron_stopped", 34, 50),
    ("slow", 52, 66),
    ("brute_force", 74, 82),
    ("worker_stopped", 90, 106),
    ("backend_killed", 110, 118),
]
"""Name, start and end in seconds. The stopped and killed services stay down."""

HAPROXY_CONFIG = """
global
    log stdout format raw local0
defaults
    mode http
    log global
    option httplog
    timeout connect 2s
    timeout client 10s
    timeout server 10s
listen telemetry
    bind 127.0.0.1:{proxy_port}
    server api 127.0.0.1:{api_port} check inter 500
"""
PERIODIC_JOB = 'while :; do date "+%F %T.%3N INFO compaction finished segments=$((RANDOM % 9 + 1))"; sleep 2.5; done'


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_services(directory, proxy_port, records):
    """Start each service with a thread that appends its lines to `records`, and return the processes by name."""
    api_port, broker_port = find_free_port(), find_free_port()
    (directory / "haproxy.cfg").write_text(HAPROXY_CONFIG.format(proxy_port=proxy_port, api_port=api_port))
    (directory / "mosquitto.conf").write_text(f"listener {broker_port} 127.0.0.1\nallow_anonymous true\nlog_type all\n")
    subscriber = ["mosquitto_sub", "-h", "127.0.0.1", "-p", broker_port, "-t", "readings", "-q", "1"]
    commands = {
        "broker": ["mosquitto", "-c", directory / "mosquitto.conf"],
        "api": ["node", Path(__file__).with_name("api.mjs"), api_port, broker_port],
        "consumer": ["stdbuf", "-oL", *subscriber, "-F", "@Y-@m-@d @H:@M:@S stored reading %p from %t"],
        "compactor": ["bash", "-c", PERIODIC_JOB],
        "proxy": ["haproxy", "-db", "-f", directory / "haproxy.cfg"],
    }

    def collect_lines(service, process):
        for line in process.stdout:
            records.append({"time": time.time(), "service": service, "text": line.rstrip("\n")})

    processes = {}
    for service, command in commands.items():
        processes[service] = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        threading.Thread(target=collect_lines, args=(service, processes[service]), daemon=True).start()
        time.sleep(1)
    return processes


def send_request(port, client, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5, source_address=(f"127.0.0.{client}", 0))
    with suppress(OSError, http.client.HTTPException):
        connection.request(method, path)
        connection.getresponse().read()
    connection.close()


def inject_fault(name, processes):
    if service := {"cron_stopped": "compactor", "worker_stopped": "consumer", "backend_killed": "api"}.get(name):
        processes[service].terminate() if service != "api" else processes[service].stdin.close()
    elif not processes["api"].stdin.closed:
        print(name, file=processes["api"].stdin, flush=True)


def record_run(faults, seed):
    """Return the records of one run under Poisson load, and its start time."""
    rng, records, port, active_fault = random.Random(seed), [], find_free_port(), "none"
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(32) as executor:
        processes = start_services(Path(directory), port, records)
        try:
            start = time.time()
            while (elapsed := time.time() - start) < RUN_SECONDS:
                fault = next((name for name, onset, end in faults if onset <= elapsed < end), "none")
                if fault != active_fault:
                    inject_fault(active_fault := fault, processes)
                load = 4 if fault == "brute_force" else 1
                if rng.random() > 1 / load:
                    request = 200, "GET", f"/devices/{rng.randrange(500)}/history"
                else:
                    method, resource = rng.choice([("POST", "readings"), ("GET", "history")])
                    request = rng.randrange(2, 60), method, f"/devices/{rng.randrange(500)}/{resource}"
                executor.submit(send_request, port, *request)
                time.sleep(rng.expovariate(load * REQUESTS_PER_SECOND))
            return [record for record in records if record["time"] >= start], start
        finally:
            for process in processes.values():
                process.terminate()


def write_runs(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed, run in enumerate(("normal_a", "normal_b", "faulty")):
        records, start = record_run(FAULTS if run == "faulty" else [], seed)
        with gzip.open(output_directory / f"{run}.jsonl.gz", "wt", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    faults = [{"fault": name, "start": start + onset, "end": start + end} for name, onset, end in FAULTS]
    (output_directory / "faulty.faults.json").write_text(json.dumps(faults, indent=1))


if __name__ == "__main__":
    write_runs(Path(sys.argv[1], "stack"))
