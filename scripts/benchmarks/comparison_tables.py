"""The tables and ratios that versus_trl.py prints for a workload, from the results of its runs."""

from scripts.benchmarks.trl_settings import YARDSTICK

OURS = "async_rlhf"
PHASES = "generation", "scoring", "update"


def label(result):
    return f"{result['side']} {result['setting']}"


def speed(result):
    """Where both sides train on the same rows, TRL's result has no count of tokens, and steps are compared."""
    return (1 if result["losses"] else result["tokens"]) / result["step_seconds"]


def memory(result):
    return result.get("gpu_gib", result["peak_gib"])


def floor(result):
    return sum(result["floors"].values())


def typical(runs):
    """One setting's run of median speed, with the median floor, the highest peaks, and the range of its steps."""

    def median(key):
        return sorted(runs, key=key)[(len(runs) - 1) // 2]

    result = median(speed) | {"step_range": [end(run["step_seconds"] for run in runs) for end in (min, max)]}
    if "floors" in result:
        result |= {name: median(floor)[name] for name in ("floors", "rates")}
    return result | {name: max(run[name] for run in runs) for name in ("peak_gib", "gpu_gib") if name in result}


def table(head, rows):
    return ["| " + " | ".join(cells) + " |" for cells in (head, ["---"] * len(head), *rows)] + [""]


def runs_table(results):
    offline = bool(results[0]["losses"])
    head = ["losses"] if offline else ["tokens per second", "prompt + response tokens", *PHASES]
    rows = []
    for result in results:
        if offline:
            cells = [" ".join(f"{loss:.3f}" for loss in result["losses"])]
        else:
            cells = [f"{speed(result):.1f}", f"{result['prompt_tokens']:.0f} + {result['tokens']:.0f}"]
            cells += [f"{result['phases'][phase]:.2f}" for phase in PHASES]
        cells += [f"{result['step_seconds']:.2f}", " to ".join(f"{seconds:.2f}" for seconds in result["step_range"])]
        figures = f"{memory(result):.2f}", f"{result['startup_seconds']:.0f}"
        rows.append([label(result), *cells, *figures])
    peak = "peak GiB on the GPU" if "gpu_gib" in results[0] else "peak GiB of all processes"
    return table(["", *head, "step", "over the rounds", peak, "seconds to start"], rows)


def floors_table(ours):
    phases, rows = list(ours[0]["floors"]), []
    for result in ours:
        floors = result["floors"]
        pairs = [(result["phases"][phase], floors[phase]) for phase in phases]
        pairs.append((result["step_seconds"], floor(result)))
        rates = result["rates"]
        shown = f"{rates['many_rows'] / 1e9:,.0f} GFLOP/s"
        shown += f", {rates['decoding'] / 1e9:,.0f} when decoding" if rates["decoding"] else ""
        shown += f", {rates['memory'] / 1e9:,.0f} GB/s" if rates["memory"] else ""
        cells = [f"{seconds:.2f}, {floor:.2f} ({floor / seconds:.0%})" for seconds, floor in pairs]
        gap = f"{result['logprob_gap']:.1e}" if "logprob_gap" in result else ""
        rows.append([result["setting"], *cells, shown, gap])
    return table(["our seconds, and their floor", *phases, "step", "rates", "logprob_gap"], rows)


def ratios(ours, theirs):
    best, by_precision = max(ours, key=speed), {result["setting"]: result for result in ours}
    if equals := [result for result in theirs if result["float32_weights"]]:
        rival = max(equals, key=speed)
        yield f"{label(best)} is {speed(best) / speed(rival):.2f} times as fast as {label(rival)}, its fastest here."
    for result in theirs:
        if result["float32_weights"] and result is not rival:
            yield f"It is {speed(best) / speed(result):.2f} times as fast as {label(result)}."
        if abs(result.get("prompt_tokens", best["prompt_tokens"]) - best["prompt_tokens"]) > 0.5:
            yield f"**{label(result)} had other prompts than we had, so its ratios mean nothing.**"
        if not result["float32_weights"]:
            yield (
                f"{label(best)} is {speed(best) / speed(result):.2f} times as fast as {label(result)}, which keeps no "
                "float32 weights and so does not compute the same."
            )
    if yardsticks := [result for result in theirs if result["setting"] == YARDSTICK] or equals:
        yardstick = min(yardsticks, key=memory)
        shares = " and ".join(f"{memory(result) / memory(yardstick):.2f} in {result['setting']}" for result in ours)
        yield f"Our memory, as a share of that of {label(yardstick)}, is {shares}."
    for result in ours:
        share = floor(result) / result["step_seconds"]
        yield f"In {result['setting']}, a step reaches {share:.0%} of its floor."
    if len(by_precision) == 2:
        yield f"bf16 is {speed(by_precision['bf16']) / speed(by_precision['fp32']):.2f} times as fast as fp32."
    for result in ours:
        if "mfu" in result:
            whole = sum(result["operations"].values()) / result["step_seconds"] / result["peak_flops"]
            yield f"The MFU is {result['mfu']:.1%} in the update, and {whole:.1%} over the whole step."


def summary(results):
    """Lines of Markdown."""
    runs = {}
    for result in results:
        if "error" not in result:
            runs.setdefault(label(result), []).append(result)
    done = list(map(typical, runs.values()))
    ours, theirs = ([result for result in done if (result["side"] == OURS) == mine] for mine in (True, False))
    lines = runs_table(done) if done else []
    if ours:
        lines += [*floors_table(ours), *(f"- {line}" for line in ratios(ours, theirs))]
    missing = [result for result in results if "error" in result]
    return lines + [
        f"- A run of {label(result)} failed: {result['error'].strip().splitlines()[-1]}" for result in missing
    ]
