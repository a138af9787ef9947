"""Build through a loopback S3 server that fails one request in ten, with two kills, and compare with a clean build."""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tabulate import tabulate
from watch import watch

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from loopback import Archive, one_in_ten


def digests(cache: Path) -> dict[Path, bytes]:
    files = (path for path in cache.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(cache): hashlib.sha256(path.read_bytes()).digest() for path in files}


def tally(server: Archive, seconds: float) -> dict[str, float]:
    outcomes, delivered = Counter(outcome for *_, outcome in server.log), server.delivered()
    absent = [key for _, key, outcome in server.log if outcome == 404 and not (server.folder / key).exists()]
    return {
        "Requests": len(server.log),
        "The minimum: distinct objects, present or absent": len({key for _, key, _ in server.log}),
        "Failed on purpose": len(server.log) - outcomes[200] - outcomes[206] - len(absent),
        "Asking again after a true 404": len(absent) - len(set(absent)),
        "Objects delivered again": delivered.total() - len(delivered),
        "HEAD or LIST": sum(method != "GET" or "?" in key for method, key, _ in server.log),
        "Most at once": server.most_busy,
        "Seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shots", type=int, nargs="?", default=200)
    shots = parser.parse_args().shots
    with tempfile.TemporaryDirectory() as name, Archive(folder := Path(name)) as server:
        watch(f"mastprep synth shots --shots {shots} --seed 5", folder)
        command = f"mastprep build --tasks all --source s3://shots --endpoint {server.url} --cache"
        clean = tally(server, watch(f"{command} clean", folder).seconds)
        server.log, server.fault, began = [], one_in_ten(), time.perf_counter()
        for share in (0.3, 0.7):
            words = [sys.executable, "-m", *command.split(), "faulty"]
            process = subprocess.Popen(words, cwd=folder, stderr=subprocess.DEVNULL)
            while len(server.log) < share * clean["Requests"]:
                if process.poll() is not None:
                    sys.exit("the build ended before it could be killed")
                time.sleep(0.05)
            process.kill()
            process.wait()
        watch(f"{command} faulty --workers 3", folder)
        faulty = tally(server, time.perf_counter() - began)
        print(tabulate([[key, clean[key], faulty[key]] for key in clean], ["", "Clean", "Faulty"], "github", ",.0f"))
        first, second = digests(folder / "clean"), digests(folder / "faulty")
        if differing := sorted({path for path, _ in first.items() ^ second.items()}):
            sys.exit(f"{len(differing)} files differ, such as {differing[0]}")
        print(f"\nAll {len(first):,} files of the two caches are equal.")


if __name__ == "__main__":
    main()
