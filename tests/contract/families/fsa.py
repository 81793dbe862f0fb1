from tiny_decoder import TileDecoder

CHEAP_SETTINGS = {"fsa": {"steps": 16, "step_size": 0.04}}

AUXILIARIES = {"fsa": lambda: {"weights": TileDecoder()}}
