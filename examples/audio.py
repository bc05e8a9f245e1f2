"""Spectrograms that are computed once, between all epochs and jobs, with a fresh random crop each time.

python examples/audio.py [FOLDER]
"""

import sys
from pathlib import Path

import soundfile
import synthetic
import torch

import potluck

WINDOW, HOP, FRAMES = 1024, 128, 100


@potluck.shared
def spectrogram(path):
    signal = torch.from_numpy(soundfile.read(path, dtype="float32", always_2d=True)[0]).mean(1)
    spectrum = torch.stft(signal, WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True)
    return torch.nn.functional.avg_pool1d(spectrum.abs().T, 8).T.log1p()


class Clips(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".flac", ".wav"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        whole = spectrogram(self.paths[index])
        whole = torch.nn.functional.pad(whole, (0, max(0, FRAMES - whole.shape[1])))
        start = int(torch.randint(whole.shape[1] - FRAMES + 1, ()))
        return whole[:, start : start + FRAMES]


if __name__ == "__main__":
    with synthetic.clips(sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        loader = potluck.DataLoader(Clips(folder), batch_size=8, shuffle=True, num_workers=2)
        for epoch in range(3):
            print(f"epoch {epoch}: mean {torch.stack([batch.mean() for batch in loader]).mean():.3f}")
    print(f"computed {loader.stats().computed}, reused {loader.stats().reused}")
