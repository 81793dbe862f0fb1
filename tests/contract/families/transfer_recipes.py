from contract import tiny

CHEAP_SETTINGS = {
    "bsr": {"steps": 2, "copies": 2},
    "bpa": {"steps": 4},
    "dem": {"steps": 2, "views": 2},
    "bfa": {"steps": 3, "probes": 2},
    "mef": {"steps": 3, "samples": 2},
    "cfm": {"steps": 4},
    "autotransfer": {"passes": 24},
}

AUXILIARIES = {"cfm": lambda: {"pool": tiny.make_samples(8, seed=2)[0]}}
