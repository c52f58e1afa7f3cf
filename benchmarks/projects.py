"""Benchmark scaling with the number of projects and clusters, on synthetic snapshots of one Google Cloud folder."""

from contextlib import chdir

import fleet
from benchmarks.timing import clear_cache, measure_min_time, print_limit_check
from tests.support.cloud import IRIS_LABELS, build_node, build_ray_labels, store_listing

FRAMES = ("share", "nodes", "clusters", "verdict", "actions", "gaps")


def measure_projects(temp_directory):
    small_seconds, large_seconds = time_frames(temp_directory, 300), time_frames(temp_directory, 3000)
    print_limit_check(
        f"3,000 projects ({large_seconds:.2f} s) against 300 ({small_seconds:.2f} s), five snapshots, cold",
        large_seconds / small_seconds,
        12,
        "times",
    )


def time_frames(temp_directory, project_count):
    """Time `FRAMES`. Half the projects have numeric names, a third a cluster, and a third an unlabelled node."""
    names = [f"team-{index}" if index % 2 else str(1000 + index) for index in range(project_count)]
    nodes = [
        build_node(
            name, (IRIS_LABELS, build_ray_labels(f"c{index}"), None)[index % 3], project=name, number=str(1000 + index)
        )
        for index, name in enumerate(names)
    ]

    def load_frames():
        m = fleet.load(data_dir="data/snapshots", as_of="2026-03-20")
        return {name: m.frame(name) for name in FRAMES}

    directory = temp_directory / f"projects-{project_count}"
    directory.mkdir()
    with chdir(directory):
        for day in range(16, 21):
            store_listing(f"2026-03-{day}", nodes, scopes=["folders/9"])
        seconds, frames = measure_min_time(load_frames, setup=clear_cache)
    assert frames["nodes"]["project"].nunique() == project_count
    assert len(frames["clusters"]) == project_count // 3
    return seconds
