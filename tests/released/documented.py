"""Picks out of a release's recorded interface what its docs show. Only that is promised to stay."""

# docs/own-kernels.md refers to help(autotune.Target), so all of that class's members count.
WHOLE_CLASSES = {"Target"}
# The members that the docs show, beside each class's constructor arguments.
MEMBERS = {
    "Config": {"structure", "to_dict"},
    "Problem": {"default_config"},
    "Site": {"randn"},
    "Experts": {"forward"},
}
# The docs name these targets only as things to make and to give to `tune`.
TARGETS = {"MoETarget", "AttentionTarget", "SparseMLATarget", "EngineTarget"}
UNDOCUMENTED_ARGUMENTS = {"activation", "runs_on"}  # of those targets
UNDOCUMENTED_NAMES = {"autotune.analysis.tables.problem_name", "autotune.analysis.tables.run_name"}


def _documented_part(name, described):
    if "members" not in described or name in WHOLE_CLASSES:
        return described
    hidden = UNDOCUMENTED_ARGUMENTS if name in TARGETS else ()
    parameters = [each for each in described["parameters"] if each[0] not in hidden]
    shown = {each[0] for each in parameters} | MEMBERS.get(name, set())
    members = {member: value for member, value in described["members"].items() if member in shown}
    return {"parameters": parameters, "members": members}


def documented(interface):
    names = interface["names"].items()
    kept = {name: _documented_part(name, described) for name, described in names if name not in UNDOCUMENTED_NAMES}
    return {**interface, "names": kept}
