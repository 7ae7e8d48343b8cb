"""`async-rlhf doctor`: try each path that a run would take here, on a tiny model, against a plain result.

`checks` lists the checks, and `supervisor` runs them in a child process, so that a crash or a hang costs only one.
In that process, `bench` holds the cluster and the workers, `devices` checks the workers, and `engines` checks whole
runs. `worker` is the workers' side, and `plain` computes what they should get.
"""
