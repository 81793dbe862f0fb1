"""AutoAttack's per-image outcomes and pass counts, which do not depend on Feint and are stored.

    python -m benchmarks.autoattack IMAGE_COUNT [MODEL ...] [--batch-size SIZE]

extends the stored outcomes to IMAGE_COUNT images per model. An interrupted run resumes.
"""

import argparse
import json

from pyautoattack import AutoAttack

from benchmarks import cases
from benchmarks.harness import DEVICE, RESULTS_DIRECTORY, describe_environment, write_json

OUTCOMES_DIRECTORY = RESULTS_DIRECTORY / "autoattack"
BATCH_SIZE = 100
FIRST_INDICES = {"deit_tiny": 150}  # target selection was tuned on one of its earlier photos


def run_autoattack(case, norm, eps):
    """Run the standard version on one batch, and return its images and its forward pass count.

    ImageNet models get only its first two attacks, APGD with cross-entropy and targeted APGD.
    """
    batch_sizes = []
    attack = AutoAttack(case.model, norm=norm.capitalize(), eps=eps, seed=0, device=DEVICE)
    if case.name in cases.HUB_MODELS:
        attack.attacks_to_run = ["apgd-ce", "apgd-t"]
    with case.model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0]))):
        images, _ = attack.run_standard_evaluation(*case.arguments[1:], batch_size=len(case.labels))
    return images, sum(batch_sizes)


def read_batches(name):
    """Return the stored batches of the model `name`, from its first held-out image on."""
    path = OUTCOMES_DIRECTORY / f"{name}.json"
    return json.loads(path.read_text())["batches"] if path.exists() else []


def join_robust_masks(batches):
    """Return AutoAttack's outcome for each image of the stored `batches`."""
    return [digit == "1" for batch in batches for digit in batch["robust_mask"]]


def get_next_index(name):
    """Return the index of the first image of the model `name` without a stored outcome."""
    first_index = FIRST_INDICES.get(name, cases.get_held_out_start(name))
    return first_index + len(join_robust_masks(read_batches(name)))


def append_batch(case, images, pass_count):
    """Store the output of `run_autoattack` for the batch that follows the stored ones."""
    batches, (norm, eps) = read_batches(case.name), cases.BUDGETS[case.name]
    robust_mask = case.compute_robust_mask(images, eps, norm)
    batch = {
        "start": get_next_index(case.name),
        "robust_mask": "".join(map(str, robust_mask.int().tolist())),
        "passes": pass_count,
    }
    content = {"environment": describe_environment(), "norm": norm, "eps": eps}
    write_json(OUTCOMES_DIRECTORY / f"{case.name}.json", content | {"batches": [*batches, batch]})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image_count", type=int)
    parser.add_argument("models", nargs="*", default=cases.ROBUST_MODELS)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE)
    arguments = parser.parse_args()
    for name in arguments.models:
        while (count := len(join_robust_masks(read_batches(name)))) < arguments.image_count:
            start = get_next_index(name)
            end = start + min(arguments.batch_size, arguments.image_count - count)
            case = cases.load_indices(name, list(range(start, end)))
            append_batch(case, *run_autoattack(case, *cases.BUDGETS[name]))
            print(f"Stored images {start} to {end - 1} of {name}.", flush=True)


if __name__ == "__main__":
    main()
