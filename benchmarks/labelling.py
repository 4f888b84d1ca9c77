"""How long an annotator waits for the next pair: from sending a label to holding the next question.

    python benchmarks/labelling.py [--pairs 100000 | --data FILE] [--labellers 1 100] [--labels 2000]

The annotators are scripts. One alone never pauses, and each of several reads for half a second on average.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import quantiles
from typing import Any


def run_annotator(port: int, name: str, vote_count: int, mean_pause_seconds: float) -> list[float]:
    connection, rng, latencies = HTTPConnection("127.0.0.1", port), random.Random(name), []

    def post(action: str, **body: Any) -> dict[str, Any]:
        content = json.dumps({"annotator": name} | body)
        connection.request("POST", f"/api/{action}", content, {"Content-Type": "application/json"})
        return json.load(connection.getresponse())["question"]

    question = post("next")
    while question and len(latencies) < vote_count:
        time.sleep(2 * mean_pause_seconds * rng.random())
        start_time = time.perf_counter()
        question = post(
            "vote", question_id=question["id"], idempotency_key=question["idempotency_key"], scores=[1, 0]
        )
        latencies.append(1000 * (time.perf_counter() - start_time))
    return latencies


def write_random_pairs(path: Path, pair_count: int) -> Path:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(pair_count):
            row = {name: rng.randbytes(200).hex(" ", 3) for name in ("prompt", "chosen", "rejected")}
            print(json.dumps(row | {"preference": rng.uniform(0.5, 1)}), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--data", type=Path, help="pairs to label, instead of random text")
    parser.add_argument("--labellers", type=int, nargs="+", default=[1, 100])
    parser.add_argument("--labels", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data = options.data or write_random_pairs(Path(directory, "pairs.jsonl"), options.pairs)
        start_time = time.monotonic()
        command = [sys.executable, "-m", "preferent", "annotate", str(data), "--port", "0", "--overlap", "2"]
        command += ["--store", str(Path(directory, "pairs.labels"))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                port = int(server.stdout.readline().strip("/\n").rpartition(":")[2])
                print(f"The pairs are served after {time.monotonic() - start_time:.1f} s.")
                for count in options.labellers:
                    annotator_options = options.labels // count, 0.5 if count > 1 else 0
                    with ThreadPoolExecutor(count) as pool:
                        futures = [
                            pool.submit(run_annotator, port, f"script {index}/{count}", *annotator_options)
                            for index in range(count)
                        ]
                    latencies = [latency for future in futures for latency in future.result()]
                    median, p95 = (quantiles(latencies, n=20)[index] for index in (9, 18))
                    print(
                        f"{count} concurrent annotators: median {median:.1f} ms, 95th percentile {p95:.1f} ms"
                    )
            finally:
                server.kill()


if __name__ == "__main__":
    main()
