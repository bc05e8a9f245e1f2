"""The ImageNet training recipe on photos that lie in a library's own files: Arrow tables and tar shards."""

from pathlib import Path
from typing import Any

import torch
from torchvision.datasets import ImageFolder

from benchmarks.recipes.classification import TRAINING, Loading
from potluck.cli.demo.job import imagenet_recipe

_SHARDS = 4


def hugging_face(photos: Path, scratch: Path) -> Loading:
    """`with_transform` and a collate function, as in the image classification example of transformers."""
    import datasets
    from tqdm import tqdm

    datasets.disable_progress_bars()
    tqdm.monitor_interval = 0  # Or writing the table would leave a thread behind.
    paths, labels = zip(*ImageFolder(photos).samples, strict=True)
    columns = {"image": [Path(path).read_bytes() for path in paths], "label": labels}
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(max(labels) + 1))
    datasets.Dataset.from_dict(columns, features).save_to_disk(scratch)
    transform = imagenet_recipe()

    def augment(rows: dict[str, Any]) -> dict[str, Any]:
        rows["pixel_values"] = [transform(image.convert("RGB")) for image in rows["image"]]
        return rows

    def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        pixels = torch.stack([row["pixel_values"] for row in rows])
        return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in rows])}

    return datasets.load_from_disk(scratch).with_transform(augment), TRAINING | {"collate_fn": collate}


def web_dataset(photos: Path, scratch: Path) -> Loading:
    """Shuffled shards with `decode("pil")`. The shuffles are seeded, or they would follow the clock."""
    import webdataset

    samples, shards = ImageFolder(photos).samples, [str(scratch / f"{n}.tar") for n in range(_SHARDS)]
    for first, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for number in range(first, len(samples), _SHARDS):
                path, label = samples[number]
                writer.write({"__key__": f"{number:06}", "jpg": Path(path).read_bytes(), "cls": label})
    dataset = webdataset.WebDataset(shards, shardshuffle=_SHARDS, seed=0).shuffle(1000, seed=0)
    return dataset.decode("pil").to_tuple("jpg", "cls").map_tuple(imagenet_recipe(), int), {"batch_size": 32}
