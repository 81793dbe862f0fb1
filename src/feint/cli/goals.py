"""Builds the goal that the values of `CommonOptions` select."""

from collections.abc import Mapping
from typing import Any

import feint
from feint.errors import FeintError
from feint.io.formatting import format_list

MULTI_LABEL_OPTIONS = ("multi_label", "label_thresholds", "flip")
EMBEDDING_OPTIONS = ("reference_images", "cosine_threshold", "impersonate")


def check_goal_options(options: Mapping[str, Any]) -> None:
    """Reject options that contradict each other, before the model is loaded."""
    multi_label = _list_given_flags(options, MULTI_LABEL_OPTIONS)
    embedding = _list_given_flags(options, EMBEDDING_OPTIONS)
    top_k = ["--top-k"] if options["top_k"] > 1 else []
    conflicts = [flags[0] for flags in (multi_label, embedding, top_k) if flags]
    targets = _list_given_flags(options, ("targeted", "target", "flip", "impersonate"))
    for flags in (conflicts, targets):
        if len(flags) > 1:
            raise FeintError(f"Give either {flags[0]} or {flags[1]}, not both.")
    if embedding and None in (options["reference_images"], options["cosine_threshold"]):
        raise FeintError("An embedding model needs both --reference-images and --cosine-threshold.")


def build_goal(options: Mapping[str, Any], model: "feint.Model") -> "feint.Goal":
    if options["reference_images"] is not None and options["cosine_threshold"] is not None:
        threshold, margin = options["cosine_threshold"], options["margin"]
        return feint.load_embedding_goal(
            options["reference_images"], model, threshold=threshold, margin=margin
        )
    if not _list_given_flags(options, MULTI_LABEL_OPTIONS):
        return feint.Goal(options["top_k"], options["margin"])
    thresholds, names = options["label_thresholds"] or (0.5,), model.class_names or ()
    labels = [] if options["flip"] is None else options["flip"].split(",")
    labels = [options["flip"]] if options["flip"] in names else [label.strip() for label in labels]
    flip = [int(label) if label.isdecimal() and label not in names else label for label in labels]
    return feint.MultiLabelGoal(
        thresholds if len(thresholds) > 1 else thresholds[0], flip, margin=options["margin"]
    )


def find_target(options: Mapping[str, Any], goal: "feint.Goal") -> int | None:
    """Return the index that `--target` or `--impersonate` gives."""
    if isinstance(goal, feint.MultiLabelGoal) and options["target"] is not None:
        raise FeintError("--target is one class. For a multi-label model, use --flip.")
    if options["impersonate"] is None or not isinstance(goal, feint.EmbeddingGoal):
        target: int | None = options["target"]
        return target
    if options["impersonate"] not in goal.names:
        raise FeintError(
            f"--impersonate {options['impersonate']} is none of the references in "
            f"{options['reference_images']}: {format_list(goal.names)}."
        )
    return goal.names.index(options["impersonate"])


def _list_given_flags(options: Mapping[str, Any], names: tuple[str, ...]) -> list[str]:
    values = {name: options[name] for name in names}
    return [
        f"--{name.replace('_', '-')}"
        for name, value in values.items()
        if value is not None and value is not False
    ]
