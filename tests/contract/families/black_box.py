CHEAP_SETTINGS = {
    "hopskipjump": {"queries": 100},
    "rays": {"queries": 60},
    "spsa": {"steps": 8, "samples": 64},
}
