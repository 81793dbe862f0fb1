CHEAP_SETTINGS = {"advdrop": {"max_quant": 250, "step_size": 6, "steps": 15, "restarts": 3}}
