"""Gives kmoed a host's rates through their file, so that it measures none."""

import json

DESKTOP = {"ram": 65e9, "operations": 4e12}
SERVER = {"ram": 600e9, "operations": 20e12}
GPU = {"memory": 900e9, "attention": 135e12, "gemm": 170e12}


def with_rates(folder, links=(25e9,), ram=65e9, operations=4e12, cpu_bytes=None, **gpu):
    """Flags for a host with a GPU on each link. Rates are bytes or operations a second."""
    records = {"cpu": {"rates": {"ram": ram, "bytes": cpu_bytes or ram, "operations": operations}}}
    records |= {f"gpu{g}": {"rates": GPU | gpu | {"link": link}} for g, link in enumerate(links)}
    (folder / "counts.rates.json").write_text(json.dumps({"format": "kmoe-rates", "version": 1, "records": records}))
    return ("--expert-counts", folder / "counts.json", "--hot-experts", "frozen")
