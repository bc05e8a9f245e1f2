"""Operations as plain data. Start with `table.py`; `recording.py` lists them for one image."""
