"""Chains as workers report them, with the costs and sizes of ImageNet photos."""

import xxhash

from potluck.protocol.chains import DECODE, Step

STEPS = {
    "Resize": ("fixed", 900, 260_000),
    "CenterCrop": ("fixed", 10, 150_000),
    "Pad": ("fixed", 30, 900_000),
    "RandomCrop": ("random", 10, 150_000),
    "RandomResizedCrop": ("random", 500, 150_000),
    "Flip": ("random", 10, 150_000),
    "ColorJitter": ("random", 3000, 150_000),
    "ToTensor": ("cheap", 60, 600_000),
    "Lambda": ("private", 5000, 1000),
    "mel": ("function", 1, 1_000_000),
}
DECODED = 600_000
VALIDATION = "Resize CenterCrop ToTensor"
TRAINING = "RandomResizedCrop Flip ToTensor"


def node_of(names):
    return xxhash.xxh3_64_digest(names.encode())


def chain_of(names, slowness=1.0):
    """A decode, and then the steps named."""
    steps, names = [Step(DECODE, "decode", "fixed", 1500 * slowness, DECODED)], names.split()
    for place, name in enumerate(names):
        kind, cost_us, size = STEPS[name]
        steps.append(Step(node_of(" ".join(names[: place + 1])), name, kind, cost_us * slowness, size))
    return tuple(steps)


def any_chain(chance):
    usual = [VALIDATION, TRAINING, "Resize RandomCrop Flip", "RandomResizedCrop Flip ColorJitter", ""]
    names = chance.choice([*usual, " ".join(chance.choices(list(STEPS), k=chance.randrange(6)))])
    return chain_of(names, chance.choice([0, 0.5, 1, 1, 3]))
