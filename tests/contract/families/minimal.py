CHEAP_SETTINGS = {
    "fab": {"steps": 6, "rivals": 2},
    "ddn": {"steps": 12},
    "fmn": {"steps": 15},
    "carliniwagner": {"steps": 10, "rounds": 2},
    "lbfgs": {"steps": 5, "rounds": 3},
    "sigmazero": {"steps": 15},
    "jsma": {},
    "smallest": {"effort": "quick"},
}
