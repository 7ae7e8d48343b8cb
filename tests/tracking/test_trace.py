import random
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from async_rlhf.tracking import Recorder
from tests.tracking.runs import EPOCH, configure, events, span, step_spans


def start(folder, resume_step=0):
    return Recorder(configure(folder), resume_step=resume_step, total_steps=None)


def times(folder):
    return [(event["ts"] / 1e6 - EPOCH, event["dur"] / 1e6, event["args"]["step"]) for event in events(folder)]


def test_groups_are_processes_and_ranks_are_threads(tmp_path):
    spans = [*step_spans(1), span("critic.forward", 4.6, 5.5, group="critic+reward", rank=1)]
    start(tmp_path).record(1, {}, [], spans)
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events(tmp_path, "M") if "name" in e["args"]}
    found = {(e["name"], e["cat"], names[e["pid"], None], names[e["pid"], e["tid"]]) for e in events(tmp_path)}
    assert found > {
        ("critic.forward", "work", "critic+reward", "rank 0"),
        ("critic.forward", "work", "critic+reward", "rank 1"),
        ("wait:critic", "wait", "critic+reward", "wait:critic"),
        ("vacate:actor", "handover", "actor+ref", "hand-over 0"),
    }
    [event] = [event for event in events(tmp_path) if event["args"]["rank"] == 1]
    assert (event["dur"], event["args"]) == (900_000, {"group": "critic+reward", "rank": 1, "step": 1})


def test_a_ranks_tokens_stay_in_the_trace_on_resume(tmp_path):
    start(tmp_path).record(1, {}, [], [replace(span("actor.train", 0, 1), tokens=7), span("rollout.generate", 2, 3)])
    start(tmp_path, resume_step=1)
    assert [event["args"].get("tokens") for event in events(tmp_path)] == [7, None]


def test_overlapping_requests_become_one_event(tmp_path):
    requests = [span("rollout.generate", i / 1024, 2 + i / 1024) for i in range(1025)]
    start(tmp_path).record(1, {}, [], [span("rollout.generate", 5, 6), *requests])
    assert times(tmp_path) == [(0, 3, 1), (5, 1, 1)]


def test_work_that_runs_ahead_merges_across_steps_and_is_dropped_on_resume(tmp_path):
    recorder = start(tmp_path)
    recorder.record(1, {}, [], [span("rollout.generate", 0, 2), span("rollout.generate", 1, 3, step=2)])
    assert times(tmp_path) == [(0, 2, 1), (1, 2, 2)]
    recorder.record(2, {}, [], [span("rollout.generate", 2, 5, step=2), span("rollout.generate", 4, 6, step=3)])
    recorder.close([span("actor.checkpoint", 7, 8, step=2)])
    assert sorted(times(tmp_path)) == [(0, 2, 1), (1, 4, 2), (4, 2, 3), (7, 1, 2)]
    start(tmp_path, resume_step=2)
    assert times(tmp_path) == [(0, 2, 1), (1, 4, 2), (7, 1, 2)]


def test_no_two_events_of_a_thread_overlap(tmp_path):
    noise = random.Random(0)
    recorder = start(tmp_path)
    for step in range(1, 21):
        if step == 10:
            recorder = start(tmp_path, resume_step=9)
        starts = [step + noise.random() * 2 for _ in range(10)]
        spans = [span(noise.choice("ab"), at, at + noise.random(), step + noise.randrange(3)) for at in starts]
        recorder.record(step, {}, [], spans)
        threads = defaultdict(list)
        for event in events(tmp_path):
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        assert all(a[1] <= b[0] for thread in threads.values() for a, b in pairwise(sorted(thread)))
        assert sorted(e["tid"] for e in events(tmp_path, "M") if e["name"] == "thread_name") == sorted(threads)
    assert 1 < len(threads) < 20
