"""Checks what an episode would train against what its scripted engine sampled."""

import numpy as np


def check_exact(trajectory, speaker):
    """A token's version is the number of its request. Each is trained once, after the tokens that it followed."""
    versions, seen = iter(trajectory.array("versions").tolist()), {}
    for sequence in trajectory.sequences:
        prompt, response, mask = sequence.prompt_ids, sequence.response_ids, sequence.action_mask
        tokens = [*prompt.tolist(), *response.tolist()]
        for place in len(prompt) + np.flatnonzero(mask):
            number = next(versions)
            earlier = seen.setdefault(number, [])
            assert tokens[:place] == speaker.requests[number].prompt_ids.tolist() + earlier
            earlier.append(tokens[place])
    assert next(versions, None) is None
    assert trajectory.log_probs.tolist() == (-1.0 - trajectory.array("versions")).tolist()
