"""What the cluster says of a pod, in words."""

from collections.abc import Sequence

from ...errors import SandboxError
from ...text import printable
from .api import Json

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_BAD_CONTAINER = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


def state_of(pod: Json, container: str) -> Json:
    """It has one of the keys waiting, running and terminated, or none so far."""
    return next((dict(each.get("state", {})) for each in _containers(pod) if each["name"] == container), {})


def addresses(pod: Json) -> list[str]:
    return [entry["ip"] for entry in pod["status"].get("podIPs", ())]


def removal(pod: Json | None) -> str | None:
    """Why the cluster is ending it, or has. It goes after "because"."""
    if pod is None:
        return "its pod was deleted or evicted"
    status = pod["status"]
    disruption = _condition(pod, "DisruptionTarget", "True")
    if disruption or status.get("reason") == "Evicted":
        return f"the cluster evicted its pod ({_words(status if status.get('message') else disruption or {})})"
    if pod["metadata"].get("deletionTimestamp"):
        return "its pod was deleted"
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"its node gave up its pod ({_words(status)})"
    return None


def failure(pod: Json | None) -> SandboxError | None:
    """Why it will never start."""
    if why := removal(pod):
        return SandboxError("start_failed", f"The sandbox did not start, because {why}.", "Try again.")
    assert pod
    for each in _containers(pod):
        waiting, ended = (each.get("state", {}).get(key) or {} for key in ("waiting", "terminated"))
        if waiting.get("reason") in _PULL_FAILURES:
            return SandboxError(
                "image_missing",
                f"The cluster cannot pull the image {printable(each['image'])}: {_words(waiting)}.",
                "Check its name. A private registry needs `pull_secrets`, under [kubernetes] in sandbox.toml.",
            )
        if ended.get("exitCode"):
            return SandboxError(
                "start_failed",
                f"Python did not start in the pod's image {printable(each['image'])}: {_words(ended)}.",
                "The image needs Python 3.9 or newer, as `python3`.",
            )
    return None


def obstacle(pod: Json, events: Sequence[Json]) -> str | None:
    """What holds it up, and may yet pass."""
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        return f"no node can take its pod ({_words(unscheduled)})"
    for each in _containers(pod):
        if (waiting := each.get("state", {}).get("waiting") or {}).get("reason") in _BAD_CONTAINER:
            return f"its container cannot be made ({_words(waiting)})"
    latest = _latest(events)
    return f"its node cannot start its pod ({_words(latest)})" if latest.get("type") == "Warning" else None


def waits_for_a_claim(pod: Json) -> bool:
    unscheduled = _condition(pod, "PodScheduled", "False") or {}
    return "unbound immediate PersistentVolumeClaims" in unscheduled.get("message", "")


def activity(events: Sequence[Json]) -> str | None:
    latest = _latest(events)
    return _words(latest) if latest.get("reason") == "Pulling" else None


def _latest(events: Sequence[Json]) -> Json:
    """Of the node's own."""
    of_node = [event for event in events if event.get("reason") not in ("FailedScheduling", "Scheduled")]
    return max(reversed(of_node), key=lambda event: event.get("lastTimestamp") or "", default={})


def _containers(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _condition(pod: Json, kind: str, status: str) -> Json | None:
    conditions = pod["status"].get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _words(about: Json) -> str:
    said = " ".join(str(about.get("message") or about.get("reason") or "no reason was given").split())
    return printable(said, 500).rstrip(".")
