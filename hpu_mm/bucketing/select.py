"""Finds the buckets that the user asked for."""

from hpu_mm import env, files
from hpu_mm.bucketing.given import GivenPlan
from hpu_mm.bucketing.plan_file import parse_plan
from hpu_mm.bucketing.vllm_settings import FILE_VARIABLE, is_bucket_file, parse_bucket_file, parse_variables
from hpu_mm.errors import ConfigError


def given_plan(bucket_plan: str | None) -> GivenPlan | None:
    variables = env.bucket_variables()
    file = variables.pop(FILE_VARIABLE, None)
    from_variables = parse_variables(variables)
    sources = {"bucket_plan": bucket_plan, FILE_VARIABLE: file, next(iter(variables), ""): from_variables}
    if len(named := [name for name, source in sources.items() if source]) > 1:
        raise ConfigError(f"both {named[0]} and {named[1]} set the buckets; leave out one")
    if not (path := bucket_plan or file):
        return from_variables
    what = "bucket plan" if bucket_plan else FILE_VARIABLE
    text = files.read_text(path, what)
    is_json = text.lstrip().startswith("{") or (bucket_plan and not is_bucket_file(text))
    return (parse_plan if is_json else parse_bucket_file)(text, f"{what} {path}")
