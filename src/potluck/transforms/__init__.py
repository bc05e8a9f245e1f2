"""Operations on pixels, with C kernels that give the libraries' exact results.

Start with `operations/table.py`. `shortcuts/` records the same operations for some of torchvision's steps.
"""
