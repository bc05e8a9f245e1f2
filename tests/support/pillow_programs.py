"""Random programs of Pillow calls, and a dataset that runs them and notes all that a caller can see.

A program is a tuple of lines of Python. The generator fills in templates, and runs each line in plain Pillow
to learn the modes and sizes that the next one meets. Only a line that says `see` looks at pixels.

Left out, because Pillow's own result is undefined: uninitialised images, NaN in a blur's radius or in a
`resize` box, `point` with a mode on several bands, the unused fourth byte of RGB, and threads that race to
load or edit one image.
"""

import copy
import dataclasses
import functools
import io
import os
import pickle
import random
import re
import shutil
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.files import picture

EPOCHS = 3
LARGE_PHOTOS = 8
IMAGES = "abcde"  # The variables that hold images.
LARGE = 60_000  # An image of more pixels is made smaller before anything else is done to it.


# Templates. Each is an f-string, and `|` or a new line separates them. One that starts with `3*` is three
# times as likely. A name in braces is an entry of ARGUMENTS or an attribute of `Choices`.


def options(text):
    found = []
    for option in filter(None, map(str.strip, re.split(r" \| |\n", text))):
        weight, template = re.fullmatch(r"(?:(\d+)\* )?(.*)", option).groups()
        found += [template] * int(weight or 1)
    return found


# Each argument's ordinary values, then its extreme and bad ones.
ARGUMENTS = {
    "size": (
        """5* ({n(4, 70)}, {n(4, 70)}) | (32, 32) | ({w}, {n(4, 70)}) | ({n(4, 70)}, {h}) | ({w}, {h})
        ({w // 2 + 1}, {h // 2 + 1}) | ({n(1, 9)}, {n(1, 9)}) | [{n(4, 40)}, {n(4, 40)}]""",
        """(0, 0) | (0, 7) | (7, 0) | (-3, 5) | (1, 1) | (1, 400) | (700, 2) | (12.0, 9.0) | (12.5, 9) | 16
        (np.int64(20), np.int32(11)) | np.array([14, 9]) | (True, 5) | (nan, 4) | (8,) | (8, 8, 8) | None
        '88' | (2**31, 1) | (torch.tensor(12), torch.tensor(7))""",
    ),
    "inside": (
        """4* ({n(0, w // 3)}, {n(0, h // 3)}, {n(w // 2 + 1, w)}, {n(h // 2 + 1, h)}) | (0, 0, {w}, {h})
        (0, {n(0, h // 2)}, {w}, {h}) | ({w // 2}, {h // 2}, {w // 2 + 1}, {h // 2 + 1})""",
        """(0, 0, 0, 0) | (3, 3, 3, 9) | (9, 2, 4, 8) | (2, 9, 8, 4) | (-1, 0, {w}, {h}) | [1, 1, {w}, {h}]
        (0, 0, {w + 1}, {h}) | (1, 2, 3) | 'abcd' | None | np.array([1, 2, 9, 8]) | (0, 0, 2**31, 1)
        (np.int64(1), np.uint8(2), np.int16(9), np.int32(8)) | (False, True, 5, 5) | (0, 0, None, 4)""",
    ),
    "fractional": (
        "({r(0, w / 3)}, {r(0, h / 3)}, {r(w / 2, w)}, {r(h / 2, h)}) | (0.5, 1.5, {w - 0.5}, {h - 1.5})",
        "(0, 0, 0.4, 0.4) | (np.float32(0.7), np.float64(1.2), 7.5, 6.5) | (-0.1, 0, 5, 5) | (0, 0, inf, 5)",
    ),
    "box": (
        "5* {inside} | {fractional} | ({n(-9, 5)}, {n(-9, 5)}, {n(w - 5, w + 9)}, {n(h - 5, h + 9)})",
        "({w + 3}, {h + 3}, {w + 9}, {h + 12}) | (-20, -20, -5, -5) | (0, nan, 5, 5) | (0, 0, 20000, 20000)",
    ),
    "point": (
        "({n(0, w - 1)}, {n(0, h - 1)})",
        "(-1, -1) | ({w}, 0) | (-500, 2) | [1, 1] | (1.5, 0.5) | (np.int64(1), np.int64(0)) | (1,) | None",
    ),
    "corner": ("3* {point} | (0, 0) | ({n(-12, 5)}, {n(-12, 5)})", "(900, 900) | None"),
    "resample": ("{n(0, 5)} | 0 | 2 | 3 | Image.Resampling({n(0, 5)})", "6 | -1 | None | 2.0 | 'box' | True"),
    "sampler": ("0 | 2 | 3 | Image.Resampling.BILINEAR", "1 | 4 | 9 | None | np.int64(2)"),
    "gap": ("1.0 | 2.0 | 3 | {r(1, 3)} | None", "0.5 | 0 | inf | nan | '2'"),
    "reduction": ("2 | {n(1, 6)} | ({n(1, 5)}, {n(1, 5)})", "0 | -2 | 2.0 | 500 | [2, 3] | np.int64(2)"),
    "turn": ("{n(0, 6)} | 0 | Image.Transpose({n(0, 6)})", "7 | -1 | None | 1.0 | np.int64(3) | True"),
    "angle": ("5* {r(-45, 45)} | {n(-400, 400)} | {90 * n(-1, 4)}", "nan | 1e-9 | np.float32(7) | '9' | 1e9"),
    "affine": (
        """2* ({r(.6, 1.4)}, {r(-.4, .4)}, {r(-9, 9)}, {r(-.4, .4)}, {r(.6, 1.4)}, {r(-9, 9)})
        (1, {r(-.3, .3)}, 0, 0, 1, 0) | (1, 0, {n(-9, 9)}, 0, 1, {r(-9, 9)}) | (1, 0, 0, 0, 1, 0)
        [{r(.4, 2)}, 0, {r(-3, 3)}, 0, {r(.4, 2)}, 0] | (-1, 0, {w}, 0, 1, 0)""",
        """(0, 0, 0, 0, 0, 0) | (1, 0.1, 40000, 0, 1, 0) | (900, 1, 0, 1, 900, 0) | (1, 0, 0) | None
        np.array([1, 0.2, 0, 0, 1, 3]) | (1, 0, 0, 0, 1, 0, 5, 5) | (1, 0, '0', 0, 1, 0)""",
    ),
    "perspective": (
        "(*{affine}, {r(-4, 4)} / 1000, {r(-4, 4)} / 1000)",
        "(1, 0, 0, 0, 1, 0, -0.0937, 0) | (1, 0, 0, 0, 1, 0)",
    ),
    "quad": ("({r(-4, 9)}, {n(0, 5)}, {n(0, 5)}, {h}, {r(w / 2, w)}, {h + 3}, {w}, {r(0, 9)})", "(0,) * 8"),
    "level": ("4* {n(0, 255)} | 0 | 255 | 128", "256 | -1 | 70000 | 9.5 | np.uint8(7) | None | '3' | True"),
    "colour": (
        "6* {pixel} | 0 | {n(0, 255)} | 'red' | '#3c9a5f'",
        """(1, 2) | (1, 2, 3) | (9, 8, 7, 6) | (1, 2, 3, 4, 5) | (300, -4, 256) | [1, 2, 3] | 1.5 | (7,) | ()
        (1.0, 2.0, 3.0) | 0x80402010 | -1 | 2**40 | 'no colour' | '#10203040' | np.uint8(9) | True
        (np.uint8(1), np.int64(2), 3) | 'hsl(20, 50%, 50%)'""",
    ),
    "fill": ("3* {colour} | None", "(128,) * 3"),
    "mode": (
        "6* 'RGB' | 4* 'L' | 2* 'RGBA' | 'HSV' | 'P' | {repr(mode_now)}",
        "'1' | 'LA' | 'I' | 'F' | 'CMYK' | 'YCbCr' | 'I;16' | 'RGBa' | 'La' | 'PA' | 'rgb' | None | 3",
    ),
    "factor": (
        "4* {r(0, 2)} | {r(0, 1)} | 0 | 1 | 0.5",
        "-1.5 | 40 | 1e-9 | nan | np.float32(0.3) | np.float64(1.3) | torch.tensor(0.7) | '1' | None",
    ),
    "radius": (
        "4* {r(.1, 2.5)} | {n(0, 4)} | ({r(0, 3)}, {r(0, 3)})",
        "-1 | 90 | 1e-6 | (0, 2) | [1, 2] | (1,) | np.float32(1.3) | np.int64(2) | '2' | None",
    ),
    "filter": (
        """6* ImageFilter.GaussianBlur({radius}) | 2* ImageFilter.BoxBlur({radius}) | 5* ImageFilter.{builtin}
        2* ImageFilter.UnsharpMask({r(0, 3)}, {n(0, 250)}, {n(0, 9)}) | ImageFilter.{builtin}()
        2* ImageFilter.Kernel((3, 3), {[n(-3, 6) for _ in range(9)]}, {n(1, 16)}, {n(0, 20)})
        ImageFilter.Kernel((5, 5), {[n(0, 3) for _ in range(25)]}) | ImageFilter.{rank}Filter(3)
        ImageFilter.RankFilter(3, {n(0, 8)}) | OwnFilter({n(0, 3)}) | OwnMultibandFilter({n(0, 3)})
        ImageFilter.Color3DLUT.generate(3, lambda r, g, b: (g, b * {r(0, 1)}, r))""",
        """None | 'BLUR' | ImageFilter.Kernel((3, 3), [0.1] * 9, 1e-3) | ImageFilter.Kernel((2, 2), [1] * 4)
        ImageFilter.UnsharpMask(2, 1.5, 3) | ImageFilter.UnsharpMask(1, -80, -1)
        ImageFilter.MinFilter(2)""",
    ),
    "builtin": (
        """BLUR | CONTOUR | DETAIL | EDGE_ENHANCE | EDGE_ENHANCE_MORE | EMBOSS | FIND_EDGES | SHARPEN
        2* SMOOTH | SMOOTH_MORE""",
        "SMOOTH",
    ),
    "rank": ("Median | Min | Max | Mode", "Mode"),
    "table": (
        """2* lambda v: v * {r(0, 2)} + {n(-30, 30)} | lambda v: 255 if v > {n(0, 255)} else 0
        2* [(v * {n(1, 9)} + v // 256) % 256 for v in range({256 * bands})] | list(range(256)) * {bands}""",
        """[1, 2, 3] | range({256 * bands}) | np.arange({256 * bands}) % 200 | [0.5, 1.5] * {128 * bands}
        [-7, 300] * {128 * bands} | bytes(range(256)) * {bands} | lambda v: nan | lambda v: 1 / v | None""",
    ),
    "enhance": ("Brightness | Contrast | Color | Sharpness", "Contrast"),
    "border": (
        "{n(0, 6)} | ({n(0, 6)}, {n(0, 6)}) | ({n(0, 5)}, {n(0, 5)}, {n(0, 5)}, {n(0, 5)})",
        "-2 | 90 | 1.5 | (1, 2, 3) | [1, 2] | (-3, 4, 2, -1)",
    ),
    "twin": (
        """4* {alike} | {a}.transpose({n(0, 1)}) | Image.new({a}.mode, {a}.size, {colour})
        {other}.convert({a}.mode).resize({a}.size)""",
        "3* {other} | None",
    ),
    "mask": (
        """{a}.convert('L') | {a}.convert('1') | {other}.convert('L').resize({a}.size) | {a}.convert('RGBA')
        Image.new('L', {a}.size, {level})""",
        "{other} | {a} | 3",
    ),
    "chop": (
        """lighter | darker | difference | multiply | screen | soft_light | hard_light | overlay | add
        subtract | add_modulo | subtract_modulo""",
        "logical_and | logical_or | logical_xor",
    ),
    "palette": (
        "noise({n(0, 9)}, 768).tobytes() | noise({n(0, 9)}, {3 * n(1, 60)}).tolist()",
        "[] | bytes(800) | [300, 0, 0] | None",
    ),
    "shape": ("3* {n(5, 50)}, {n(5, 50)}, 3 | 2* {n(5, 50)}, {n(5, 50)} | 24, 30, 4", "9, 9, 2 | 0, 4 | 7"),
    "raw": ("{repr(mode_now)} | 'BGR' | 'R' | 'L' | 'RGB'", "'RGB;L' | 'BGRA' | 'A' | 'P;4' | 'none'"),
    "format": ("3* 'PNG' | 2* 'JPEG' | 'BMP' | 'PPM'", "'GIF' | 'none'"),
    "F": ("F1 | F2", "F1"),
    "v": ("v1 | v2", "v1"),
    "interpolation": ("{v}.InterpolationMode.{one('NEAREST', 'BILINEAR', 'BICUBIC')}", "1 | 4"),
    "step": (
        """3* {v}.RandomResizedCrop({n(8, 40)}) | 3* {v}.Resize({n(8, 50)}, {interpolation})
        2* {v}.CenterCrop({n(8, 40)}) | 2* {v}.RandomHorizontalFlip() | {v}.RandomVerticalFlip()
        {v}.RandomCrop({n(4, 20)}, {n(0, 4)}, True) | {v}.ColorJitter(0.4, 0.4, 0.4, 0.1) | {v}.Pad({n(0, 4)})
        {v}.RandomGrayscale(0.5) | {v}.RandomRotation(30, {interpolation}) | {v}.RandAugment()
        {v}.RandomAffine(20, (0.1, 0.1)) | {v}.RandomSolarize(128) | {v}.GaussianBlur(3)
        lambda image: image.convert({mode}) | {v}.Lambda(lambda image: image.filter({filter}))
        lambda image: image.rotate({angle})""",
        "{v}.Resize(0) | {v}.RandomCrop(500) | lambda image: None",
    ),
    "steps": ("{step} | 2* {step}, {step} | {step}, {step}, {step}", "{v}.RandomApply([{step}])"),
    "ending": (
        """v1.ToTensor() | v1.PILToTensor() | 2* v1.ToTensor(), v1.Normalize([0.4], [0.3]) | np.array
        v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.4])""",
        "v1.ToTensor(), v1.Normalize([0.5], [0]) | v1.ToTensor(), v1.ToTensor()",
    ),
    "dtype": ("'int32' | 'float32' | bool", "'int64' | 'uint16'"),
    "matrix": (
        "'L', (0.3, {r(0, 1)}, 0.1, 4) | 'RGB', (0, 1, {r(0, 1)}, 0) * 3",
        "'L', (1, 2) | 'P', (1,) * 4",
    ),
    "band": ("{n(0, bands - 1)} | {a}.getbands()[-1]", "4 | -1 | 'A' | None"),
    "padding": ("3* 'constant' | 'edge' | 'reflect' | 'symmetric'", "'none'"),
    "key": ("0 | 1", "2"),
}
ARGUMENTS = {name: tuple(map(options, kinds)) for name, kinds in ARGUMENTS.items()}

SOURCES = options("""
    8* {new} = Image.open({file}) | 10* {new} = Image.open({file}).convert('RGB')
    2* {new} = Image.open({file}).convert('L') | 2* {new} = Image.open(files['palette.png'])
    3* with Image.open({file}) as opened: {new} = opened.convert({mode})
    with Image.open({file}) as {new}: {new}.load()
    with Image.open({file}) as opened: {new} = opened.crop((2, 3, 30, 28))
    2* with open({file}, 'rb') as source: {new} = Image.open(source).convert('RGB')
    file = open({file}, 'rb'); {new} = Image.open(file)
    2* file = io.BytesIO({file}.read_bytes()); {new} = Image.open(file)
    2* {new} = Image.open({file}); see({new}.draft({mode}, {size}))
    2* {new} = ImageOps.exif_transpose(Image.open({file}))
    2* path = own_copy({file}); {new} = original = Image.open(path)
    3* array = noise({n(0, 9)}, {shape}); {new} = Image.fromarray(array)
    array = noise({n(0, 9)}, 30, 40, 3)[::-1, ::2]; {new} = Image.fromarray(array)
    array = noise({n(0, 9)}, 20, 30).astype({dtype}); {new} = Image.fromarray(array)
    array = noise({n(0, 9)}, 20, 30); {new} = Image.frombuffer('L', (30, 20), array, 'raw', 'L', 0, 1)
    array = noise({n(0, 9)}, 20, 30, 4); {new} = Image.frombuffer('RGBA', (30, 20), array)
    2* {new} = Image.new({mode}, {size}, {colour}) | {new} = Image.new('RGB', {size}, ({level}, 9, {level}))
    {new} = Image.frombytes({mode}, (21, 17), noise({n(0, 9)}, 1428).tobytes())
""")
SHRINKS = options("""
    {a} = {a}.resize(({n(20, 70)}, {n(20, 70)}), {resample}, reducing_gap={gap}) | {a}.thumbnail((60, 60))
    {a} = {a}.crop(({w // 3}, {h // 3}, {w // 3 + 70}, {h // 3 + 50})) | {a} = {a}.reduce({n(12, 20)})
""")
COMMON_CALLS = options("""
    8* {a}.crop({box}) | 8* {a}.resize({size}, {resample}) | {a}.resize({size}) | 7* {a}.transpose({turn})
    2* {a}.resize({size}, {resample}, {inside}) | 2* {a}.resize({size}, {resample}, {fractional})
    2* {a}.resize(({n(2, 20)}, {n(2, 20)}), {resample}, {one('None', inside)}, {gap})
    2* {a}.reduce({reduction}) | {a}.reduce({reduction}, {inside}) | 5* {a}.convert({mode}) | 2* {a}.copy()
    2* {a}.rotate({angle}) | 2* {a}.rotate({angle}, {sampler}, {one(True, False)}, fillcolor={fill})
    {a}.rotate({angle}, {sampler}, center={corner}, translate=({n(-5, 5)}, {r(-5, 5)}))
    3* {a}.transform({one(size, a + '.size')}, Image.AFFINE, {affine}, {sampler}, fillcolor={fill})
    2* {a}.transform({size}, Image.PERSPECTIVE, {perspective}, {sampler}, fillcolor={fill})
    3* {a}.point({table}) | 6* {a}.filter({filter}) | 2* Image.blend({a}, {twin}, {factor})
    6* ImageEnhance.{enhance}({a}).enhance({factor}) | 2* ImageOps.expand({a}, {border}, {colour})
    ImageOps.solarize({a}, {level}) | ImageOps.posterize({a}, {n(0, 9)}) | ImageOps.autocontrast({a})
    ImageOps.equalize({a}) | ImageOps.{one('flip', 'mirror', 'invert', 'grayscale')}({a})
    ImageOps.fit({a}, {size}, {resample}, {one(0, 0.1)}, ({r(0, 1)}, 0.5))
""")
OTHER_CALLS = options("""
    {a}.transform({size}, Image.EXTENT, {box}, {sampler})
    {a}.transform({size}, Image.QUAD, {quad}, {sampler})
    {a}.transform({size}, Image.MESH, [((0, 0, 9, 9), {quad}), ((5, 5, 30, 20), {quad})], {sampler})
    {a}.transform({size}, {one(7, None)}, {affine}) | {a}.convert() | {a}.crop() | {a}.quantize({n(2, 40)})
    {a}.convert({matrix}) | {a}.convert('1', dither=0)
    {a}.convert('P', palette=Image.ADAPTIVE, colors={n(2, 40)}) | {a}.getchannel(0).point({table}, {mode})
    {a}.convert('HSV').convert('RGB') | Image.eval({a}, lambda v: 255 - v) | {a}.remap_palette([2, 0, 1])
    2* Image.composite({a}, {twin}, {mask}) | 3* ImageChops.{chop}({a}, {twin}) | ImageChops.invert({a})
    Image.alpha_composite({a}.convert('RGBA'), {twin}.convert('RGBA')) | ImageChops.constant({a}, {level})
    ImageChops.offset({a}, {n(-9, 9)}, {n(-9, 9)}) | ImageChops.add({a}, {twin}, {r(.5, 3)}, {n(-9, 9)})
    ImageOps.autocontrast({a}, {one(2, (1, 9))}, {one(None, 0)}, {one(None, mask)}, {one(True, False)})
    ImageOps.colorize({a}.convert('L'), 'navy', (250, {level}, 0)) | ImageOps.equalize({a}, {mask})
    ImageOps.{one('contain', 'cover')}({a}, ({n(4, 50)}, {n(4, 50)}), {resample})
    ImageOps.crop({a}, {border})
    2* ImageOps.pad({a}, {size}, {resample}, {fill}) | ImageOps.scale({a}, {r(-.1, 1.6)}, {resample})
    ImageOps.deform({a}, Deformer({quad}), {sampler}) | 2* ImageOps.exif_transpose({a})
    2* {a}.split()[{n(-1, bands - 1)}] | 2* {a}.getchannel({band})
    2* Image.merge({a}.mode, {a}.split()[::-1]) | Image.merge('RGB', [{a}.convert('L'), {mask}, {mask}])
    2* pickle.loads(pickle.dumps({a})) | copy.copy({a}) | copy.deepcopy({a}) | 2* {a}
    Image.fromarray(np.{one('array', 'asarray')}({a})) | Image.open(io.BytesIO(saved({a}, {format})))
    2* {F}.adjust_hue({a}, {r(-.52, .52)}) | {F}.rgb_to_grayscale({a}, {one(1, 3)})
    3* {F}.adjust_{one('contrast', 'brightness', 'saturation', 'sharpness', 'gamma')}({a}, {factor})
    2* {F}.pad({a}, {border}, {one(0, pixel)}, {padding})
    {F}.resized_crop({a}, {n(-3, 9)}, {n(-3, 9)}, {n(5, 40)}, {n(5, 40)}, {size}, {interpolation})
    {F}.to_pil_image({F}.{one('to_tensor', 'pil_to_tensor')}({a}))
    5* seeded({n(0, 3)}, {v}.Compose([{steps}]))({a})
""")
EDITS = options("""
    3* {a}.paste({other}, {corner}) | 2* {a}.paste({colour}, {box}) | 2* {a}.paste({twin}, None, {mask})
    {a}.paste({colour}, mask={mask}) | {other}.paste({a}, {corner}, {mask})
    3* {a}.thumbnail({size}, {resample}) | {a}.info.clear()
    3* canvas = Image.new({a}.mode, {size}, {colour}); canvas.paste({a}, {corner}); {out} = canvas
    canvas = Image.new({mode}, {size}); canvas.paste({a}, {corner}, {mask}); {out} = canvas
    3* {a}.putpixel({point}, {colour}) | {a}.putalpha({level}) | {a}.putalpha({mask})
    2* {a}.putpalette({palette}) | {a}.putpalette(noise({n(0, 9)}, 1024).tobytes(), 'RGBA')
    {a}.putdata([{pixel}] * {n(0, w * h + 1)}) | {a}.frombytes(noise({n(0, 9)}, {w * h * bands}).tobytes())
    {a}.thumbnail({size}, reducing_gap={gap}) | 2* ImageOps.exif_transpose({a}, in_place=True)
    {a}.getexif()[274] = {n(1, 8)}; ImageOps.exif_transpose({a}, in_place=True)
    2* {a}.info['transparency'] = {pixel} | {a}.info.pop('transparency', None) | {a}.info['note'] = {level}
    {a}.alpha_composite({other}.convert('RGBA')) | {a}.close() | 2* {a}.load() | {a}.readonly = 1
    see({a}.draft({mode}, {size})) | 2* ImageDraw.Draw({a}).rectangle({inside}, {colour})
    4* pixels = {a}.load() | 3* draw = ImageDraw.Draw({a}) | 3* enhancer = ImageEnhance.{enhance}({a})
    2* blur = ImageFilter.GaussianBlur({radius}); {out} = {a}.filter(blur)
    weights = [1] * 9; kernel = ImageFilter.Kernel((3, 3), weights); {out} = {a}.filter(kernel)
    table = list(range(256))[::-1] * {bands}; {out} = {a}.point(table)
    numbers = [1, 0, 9, 0, 9, 8]; {out} = {a}.transform({size}, Image.AFFINE, numbers); numbers[2] = 3
    numbers = [1, 0, 9, 8]; {out} = {a}.resize({size}, {resample}, numbers); numbers[2] = 3
    Image.MAX_IMAGE_PIXELS = {one(300, 1500, 2500, 9000)}
    3* kept[{key}] = {a} | 4* {new} = kept.get({key}, {a}) | del {a}
""")
PALETTE_EDITS = options("""
    2* {a}.putpalette({palette}) | {a}.apply_transparency() | {a}.palette.getcolor(({level}, 3, 4), {a})
    {a}.palette.palette = noise({n(0, 9)}, 768).tobytes(); {a}.palette.dirty = {n(0, 1)}
    {a}.info['transparency'] = {one(pixel, bytes(range(0, 250, 9)))} | {a}.putpixel({point}, (9, {level}, 7))
""")
EXITS = options("""
    3* array = np.asarray({a}) | 3* array = np.array({a}) | array = np.asarray({a}, np.float32)
    3* tensor = {F}.to_tensor({a}) | 3* tensor = {F}.pil_to_tensor({a}) | 2* tensor = F2.to_image({a})
    8* tensor = seeded({n(0, 3)}, {v}.Compose([{steps}, {ending}]))({a})
    tensor = {F}.normalize({F}.to_tensor({a}), [{r(0, 1)}], [{r(.1, 1)}], {one(True, False)})
    tensor = F2.to_dtype(F2.to_image({a}), torch.float32, scale={one(True, False)})
    2* see({a}.tobytes()) | 2* see({a}.tobytes('raw', {raw})) | see({a}.tobytes('raw', {a}.mode, 0, -1))
    2* see(saved({a}, {format})) | 2* see({a} == {twin}) | see({a} == {a}.copy()) | 2* see({a}.histogram())
    see({a}.histogram({mask})) | see(statistics({a})) | see(statistics({a}, {mask})) | see({a}.getbbox())
    see({a}.getextrema()) | 2* see({a}.getpixel({point})) | see({a}.getcolors(40)) | see({a}.entropy())
    see({a}.getpalette({one(None, 'RGB', 'RGBA')!r})) | see({a}.has_transparency_data) | 3* see(header({a}))
    see(list({a}.getdata())[:9]) | see({a}.getprojection()) | see(({a}.im.mode, {a}.im.size, {a}.im.bands))
    see({a}.split()) | see(dict({a}.getexif())) | 2* see({a}) | 2* batch.append({a})
    2* {a}.load(); see(at_once(lambda: np.asarray({a})))
    2* {a}.load(); see(at_once(lambda: {a}.resize({size}, {resample}).tobytes()))
""")
# What can be done once a variable exists.
LATER_USES = {
    "pixels": "3* pixels[{near}] = {one(7, 200, pixel)} | see(pixels[{near}]) | see(pixels[{point}])",
    "draw": """draw.line([(0, 0), {point}], {colour}) | draw.line((0, 0, 40, 30), {colour}, 3)
        draw.ellipse((1, 1, 20, 14), {colour}) | draw.point({corner}, {colour})""",
    "enhancer": "3* {new} = enhancer.enhance({factor}) | enhancer.image.paste({n(0, 255)}, (0, 0, 9, 9))",
    "blur": "blur.radius = {radius} | {out} = {a}.filter(blur)",
    "kernel": "weights[{n(0, 8)}] = {n(2, 9)} | {out} = {a}.filter(kernel)",
    "table": "table[:200] = [{n(0, 255)}] * 200 | {out} = {a}.point(table)",
    "array": "3* array[:{n(1, 20)}] = {n(0, 255)} | see(array) | {new} = Image.fromarray(array)",
    "tensor": "tensor[..., :{n(1, 20)}] = {n(0, 255)} | see(tensor) | batch.append(tensor)",
    "file": "file.close()",
    # What an image reads from a file that is overwritten between `open` and `load` depends on its buffer.
    "path": """original.save(path) | 2* original.load(); {a}.save(path, {format})
        2* {new} = Image.open(path); {new}.load()
        original.load(); path.write_bytes({file}.read_bytes()) | path.unlink()""",
}
LATER_USES = {name: options(text) for name, text in LATER_USES.items()}
ENDINGS = options("""
    4* see({a}) | 2* see(np.asarray({a})) | 2* see({F}.to_tensor({a})) | see({F}.pil_to_tensor({a}))
    3* batch.append({a}) | kept[{key}] = {a} | see(seeded({n(0, 3)}, {v}.Compose([{steps}, {ending}]))({a}))
""")


class Choices:
    """The values for one line's template, which suit the image `a` that the line works on."""

    def __init__(self, seed, run, a, new=None, out=None):
        self.random, self.run = random.Random(seed), run
        self.a, self.new, self.out = a, new, out
        self.image = run.images().get(a) or Image.new("RGB", (40, 30))
        (self.w, self.h), self.mode_now = self.image.size, self.image.mode
        self.bands = Image.getmodebands(self.mode_now)

    def fill_in(self, template):
        return eval(compiled(f'f"""{template} """', "eval"), {"n": self.n}, self)[:-1]

    def __getitem__(self, name):
        if name in ARGUMENTS:
            ordinary, odd = ARGUMENTS[name]
            return self.fill_in(self.random.choice(odd if self.random.random() < 0.06 else ordinary))
        if not hasattr(self, name):
            raise KeyError(name)
        return getattr(self, name)

    def n(self, low, high):
        return self.random.randint(low, max(low, high))

    def r(self, low, high):
        return round(self.random.uniform(low, high), 3)

    def one(self, *values):
        return self.random.choice(values)

    @property
    def near(self):
        return self.n(0, 7), self.n(0, 7)

    @property
    def pixel(self):
        return tuple(self.n(0, 255) for _ in range(self.bands)) if self.bands > 1 else self.n(0, 255)

    @property
    def file(self):
        names = list(self.run.files)
        photos = [name for name in names if name.startswith("photo")]
        return f"files[{self.random.choice(photos if photos and self.random.random() < 0.45 else names)!r}]"

    @property
    def other(self):
        return self._variable(lambda image: image.width * image.height <= LARGE)

    @property
    def alike(self):
        return self._variable(lambda image: (image.mode, image.size) == (self.mode_now, self.image.size))

    def _variable(self, suits):
        names = [name for name, image in self.run.images().items() if name != self.a and suits(image)]
        return self.random.choice(names or [self.a])


def choose_template(draw, run, a, failed):
    """The template for the next line, most often a common call on the image `a`."""
    image = run.images().get(a)
    if image is None or draw.random() < (0.35 if failed or 0 in image.size else 0.05):
        return draw.choice(SOURCES)
    if image.width * image.height > LARGE:
        return draw.choice(SHRINKS)
    if image.mode not in ("RGB", "L", "P") and draw.random() < 0.15:
        return "{out} = {a}.convert('RGB')"
    if (held := [name for name in LATER_USES if name in run.variables]) and draw.random() < 0.25:
        return draw.choice(LATER_USES[draw.choice(held)])
    if image.mode == "P" and draw.random() < 0.15:
        return draw.choice(PALETTE_EDITS)
    [templates] = draw.choices([COMMON_CALLS, OTHER_CALLS, EDITS, EXITS], [56, 14, 19, 11])
    return ("{out} = " if templates in (COMMON_CALLS, OTHER_CALLS) else "") + draw.choice(templates)


def write_program(seeds, files):
    """A program with a line for each pair of seeds: one for its template, and one for its arguments."""
    lines, latest = [], "a"
    with Run(files, {}) as run:
        failed = False
        for template_seed, argument_seed in seeds:
            draw, before = random.Random(template_seed), run.images()
            a = latest if latest in before and draw.random() < 0.75 else draw.choice([*before] or "a")
            new = draw.choice(IMAGES)
            choices = Choices(argument_seed, run, a, new, out=a if draw.random() < 0.6 else new)
            line = choices.fill_in(choose_template(draw, run, a, failed))
            lines.append(f"in_thread({line!r})" if draw.random() < 0.03 else line)
            failed = run.execute(lines[-1]).error is not None
            latest = next((name for name, image in run.images().items() if image is not before.get(name)), a)
        images = [name for name, image in run.images().items() if image.width * image.height <= LARGE]
        for name in draw.sample(images, len(images)):
            if name == latest or draw.random() < 0.6:
                lines.append(Choices(draw.random(), run, name).fill_in(draw.choice(ENDINGS)))
        lines += [f"see({name})" for name in ("array", "tensor") if name in run.variables]
    return tuple(lines)


@dataclasses.dataclass(frozen=True)
class Case:
    """What one seed makes: for each epoch, the programs of two samples, which share the dict `kept`."""

    seed: int
    epochs: tuple

    def lines(self):
        return list(dict.fromkeys(line for programs in self.epochs for lines in programs for line in lines))

    def without(self, dropped):
        def keep(lines):
            return tuple(line for line in lines if line != dropped)

        return Case(self.seed, tuple(tuple(map(keep, programs)) for programs in self.epochs))

    def __str__(self):
        places = {}
        for epoch, programs in enumerate(self.epochs):
            for sample, lines in enumerate(programs):
                places.setdefault(lines, []).append(f"epoch {epoch} sample {sample}")
        return "\n".join("\n".join([f"# {', '.join(at)}", *lines]) for lines, at in places.items() if lines)


def make_case(seed, files):
    """A case whose programs repeat, or differ in one line or in their ends, where a wrong key collides."""
    draw, write = random.Random(seed), functools.cache(lambda seeds: write_program(seeds, files))

    def fresh(count):
        return tuple((draw.getrandbits(32), draw.getrandbits(32)) for _ in range(count))

    def vary(seeds):
        at = draw.randrange(len(seeds))
        if draw.random() < 0.5:
            return (*seeds[:at], (seeds[at][0], draw.getrandbits(32)), *seeds[at + 1 :])
        return seeds[: at + 1] + fresh(draw.randint(1, 6))

    first = fresh(draw.randint(3, 18))
    second = vary(first) if draw.random() < 0.4 else fresh(draw.randint(3, 18))
    epochs = [(write(first), write(vary(second) if draw.random() < 0.5 else second)) for _ in range(EPOCHS)]
    return Case(seed, tuple(epochs))


def make_recipe(seed, files):
    """Cases that make the same calls on each photo, as a real dataset does, so that results recur.

    The lines up to some place are fixed. The rest get new arguments for each sample, as augmentation does.
    """
    draw = random.Random(seed)
    calls = ["{a} = " + draw.choice(COMMON_CALLS) for _ in range(draw.randint(1, 5))]
    templates = [draw.choice(SHRINKS), *calls, draw.choice(ENDINGS)]
    if draw.random() < 0.5:
        templates.insert(draw.randint(1, len(calls)), draw.choice(EDITS))
    fixed, mode = draw.randint(1, len(templates)), draw.choice(["RGB", "RGB", "L"])

    def write(name):
        lines = [f"a = Image.open(files[{name!r}]).convert({mode!r})"]
        with Run(files, {}) as run:
            for place, template in enumerate(templates):
                run.execute(lines[-1])
                arguments = f"{seed} {place}" if place < fixed else draw.random()
                lines.append(Choices(arguments, run, "a", "a", "a").fill_in(template))
        return tuple(lines)

    pairs = [(f"large{number}.jpg", f"large{number + 1}.jpg") for number in range(0, LARGE_PHOTOS, 2)]
    return tuple(Case(seed, tuple(tuple(map(write, pair)) for _ in range(EPOCHS))) for pair in pairs)


# What programs can call.


class OwnFilter(ImageFilter.Filter):
    """A user's filter, which is given Pillow's C object and passes it on to Pillow's C functions."""

    def __init__(self, way):
        self.way = way

    def filter(self, core):
        if self.way == 0:
            return Image.core.blend(core, core.transpose(0), 0.25)
        if self.way == 1:
            canvas = Image.core.fill(core.mode, core.size, 0)
            canvas.paste(core, (2, 1, core.size[0] + 2, core.size[1] + 1))
            return canvas
        return core.chop_invert() if self.way == 2 else core


class OwnMultibandFilter(OwnFilter, ImageFilter.MultibandFilter):
    """The same for all bands at once."""


@dataclasses.dataclass
class Deformer:
    """A mesh of one quadrilateral, for `ImageOps.deform`."""

    quad: tuple

    def getmesh(self, image):
        return [((0, 0, *image.size), self.quad)]


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def statistics(image, mask=None):
    found = ImageStat.Stat(image, mask)
    return found.extrema, found.mean, found.median, found.stddev


def seeded(seed, transform):
    torch.default_generator.manual_seed(seed)
    return transform


def at_once(read, count=3):
    """The results of `read` in several threads that start together."""
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: (barrier.wait(), read())[1], range(count)))


def header(image):
    """All that an image says without loading."""
    palette = image.palette and (
        image.palette.mode,
        image.palette.rawmode,
        digest(image.palette.palette or b""),
    )
    kind = type(image).__name__, image.format
    readonly = attempt(lambda: bool(image.readonly))
    return *kind, image.mode, repr(image.size), readonly, observe(image.info), palette


LIBRARY = {
    item.__name__.rpartition(".")[2]: item
    for item in (
        *(Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, copy, io, pickle, torch, v2),
        *(OwnFilter, OwnMultibandFilter, Deformer, noise, saved, statistics, seeded, at_once, header),
    )
}
LIBRARY.update(np=np, v1=v1, F1=v1.functional, F2=v2.functional, nan=float("nan"), inf=float("inf"))


# Running and observing.


def digest(data):
    return xxhash.xxh3_64_hexdigest(bytes(data))


def describe_error(error):
    """An exception's type and message, less addresses and the process's own number."""
    return type(error).__name__, re.sub(r"0x[0-9a-f]{6,}|copy-\d+", "...", str(error))


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return describe_error(error)


def observe(value):
    """Plain data that is equal only for values that no caller could tell apart."""
    if isinstance(value, Image.Image):
        before, pixels = header(value), attempt(lambda: digest(value.tobytes()))
        return before, pixels, attempt(lambda: digest(value.getpalette(None) or b"")), header(value)
    if isinstance(value, torch.Tensor):
        layout = str(value.dtype), tuple(value.shape), value.stride(), value.requires_grad
        return type(value).__name__, *layout, digest(value.numpy().tobytes())
    if isinstance(value, np.ndarray):
        flags = [name for name in ("C", "F", "WRITEABLE", "OWNDATA", "ALIGNED") if value.flags[name]]
        content = None if value.dtype == object else digest(value.tobytes())
        return type(value).__name__, value.dtype.str, value.shape, value.strides, flags, content
    if isinstance(value, dict):
        return {key: observe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = digest(repr(value).encode()) if len(value) > 20 else list(map(observe, value))
        return type(value).__name__, items
    return digest(value) if type(value) is bytes else repr(value)


@functools.lru_cache(20_000)
def compiled(line, kind="exec"):
    return compile(line, line, kind)  # Named so that the traceback of a crash shows the line.


@dataclasses.dataclass
class Outcome:
    """What one line did: what it saw, raised and warned of, and each image's mode and size after it."""

    line: str
    seen: list
    error: tuple | None
    warned: list
    images: str


class Run:
    """The variables of one program. As a context manager, it records warnings and restores Pillow's limit."""

    def __init__(self, files, kept):
        self.files, self.seen, self.batch = files, [], []
        self.variables = {**LIBRARY, "files": files, "kept": kept, "batch": self.batch}
        self.variables.update(see=self.see, in_thread=self.in_thread, own_copy=self.own_copy)

    def __enter__(self):
        self.limit, self.catcher = Image.MAX_IMAGE_PIXELS, warnings.catch_warnings(record=True)
        self.warned = self.catcher.__enter__()
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # These come whenever the collector runs.
        return self

    def __exit__(self, *details):
        self.variables.clear()
        Image.MAX_IMAGE_PIXELS = self.limit
        self.catcher.__exit__(*details)

    def images(self):
        values = {name: self.variables.get(name) for name in IMAGES}
        return {name: value for name, value in values.items() if isinstance(value, Image.Image)}

    def execute(self, line):
        self.seen, self.warned[:] = [], []
        error = attempt(exec, compiled(line), self.variables)
        warned = sorted(describe_error(warning.message) for warning in self.warned)
        images = ", ".join(f"{name}: {image.mode} {image.size}" for name, image in self.images().items())
        return Outcome(line, self.seen, error, warned, images)

    def see(self, value):
        self.seen.append(observe(value))

    def in_thread(self, line):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(exec, compiled(line), self.variables).result()

    def own_copy(self, path):
        """A new file with the same bytes, which the program may overwrite."""
        target = self.files.scratch / f"copy-{os.getpid()}{path.suffix}"
        target.unlink(missing_ok=True)
        return Path(shutil.copyfile(path, target))


class Files(dict):
    """The paths that programs open, by name, and a folder in which they may write."""

    def __init__(self, paths, scratch):
        super().__init__((path.name, path) for path in paths)
        self.scratch = scratch


def write_photos(root):
    """JPEGs of each subsampling, a PNG, and files that are cut short or are no images."""
    contents = {"photo.png": saved(picture(9, 50, 64), "PNG"), "text.jpg": b"This is no image."}
    for number, size in enumerate([(64, 48), (83, 61), (45, 70), (150, 110)]):
        picture(number, *size).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=(2 + number) % 3)
        contents[f"photo{number}.jpg"] = file.getvalue()
    for number in range(LARGE_PHOTOS):
        contents[f"large{number}.jpg"] = saved(picture(20 + number, 300, 210 + number // 4), "JPEG")
    contents |= {
        "truncated.jpg": contents["photo1.jpg"][:2000],
        "truncated.png": contents["photo.png"][:5000],
    }
    for name, content in contents.items():
        (root / name).write_bytes(content)
    return [root / name for name in contents]


class Programs(torch.utils.data.Dataset):
    """A sample is its case's number, the outcomes of its program's lines, and what that put in `batch`."""

    def __init__(self, cases, files):
        self.cases, self.files, self.epoch = cases, files, 0
        self.kept = [{} for _ in cases]

    def __len__(self):
        return 2 * len(self.cases)

    def __getitem__(self, index):
        number, sample = divmod(index, 2)
        with Run(self.files, self.kept[number]) as run:
            outcomes = [run.execute(line) for line in self.cases[number].epochs[self.epoch][sample]]
        if torch.utils.data.get_worker_info():
            # Torch's worker hangs on an image that it can't pickle, and pickles while later samples run.
            return number, outcomes, [attempt(v.copy) if hasattr(v, "palette") else v for v in run.batch]
        return number, outcomes, run.batch
