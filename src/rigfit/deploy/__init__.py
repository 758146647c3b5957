"""Releases over SSH. `docs/deploy.md` describes them for the operator.

A *release* is a folder on a host with one copy of rigfit, one config, its secrets, and the engines that it resolved to.
Its *Manifest* says what went into it, and its *Stock* what the host made of that. The host's *Site* has two links:
`good`, to the last release that was accepted, and `current`, to the one that should run.

On the operator's machine, `rollout` speaks over one *Channel* to each host. There, `landing` needs only Python: it
receives the files, and becomes the release's own *agent*, which fetches, switches and proves. The *keeper* holds the
port and runs `current`. Whenever `current` is not `good` and no agent holds the trial's lock, the keeper goes back:
so the way back is armed before any switch, and takes no connection, no agent and no clock.

Secrets cross only on SSH's standard input, and rest only in files of mode 600. Models are never removed.
"""
