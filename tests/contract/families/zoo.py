CHEAP_SETTINGS = {"zoo": {"steps": 3, "rounds": 3, "coordinates": 24}}
