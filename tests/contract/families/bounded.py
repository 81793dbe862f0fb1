CHEAP_SETTINGS = {
    "fgsm": {},
    "bim": {"steps": 4},
    "pgd": {"steps": 4},
    "mifgsm": {"steps": 4},
    "apgd": {"steps": 8},
    "biggio": {"steps": 6},
    "square": {"queries": 200},
    "autoattack": {"steps": 5, "queries": 10},
    "evaluate": {"effort": "quick"},
}
