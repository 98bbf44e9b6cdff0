"""pandas' timestamps and durations."""

from __future__ import annotations

import datetime
import importlib
import zoneinfo
from typing import Any

from worker_cache._codec.classes import package_name
from worker_cache._codec.libraries.adapter import Adapter


def _zone_fields(zone: Any) -> Any:
    if zone is None:
        return None
    if isinstance(zone, datetime.timezone):
        offset = zone.utcoffset(None)
        has_own_name = zone.tzname(None) != datetime.timezone(offset).tzname(None)
        return "offset", offset.total_seconds(), *([zone.tzname(None)] if has_own_name else [])
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key is not None:
        return "zoneinfo", zone.key
    if package_name(type(zone)) == "pytz" and zone.zone is not None:
        return "pytz", zone.zone
    raise ValueError(f"in the time zone {zone!r}")


def _zone(kind: str, value: Any, *name: str) -> Any:
    if kind == "offset":
        return datetime.timezone(datetime.timedelta(seconds=value), *name)
    return zoneinfo.ZoneInfo(value) if kind == "zoneinfo" else importlib.import_module("pytz").timezone(value)


def _timestamp(cls: Any, fields: Any) -> Any:
    moment, zone = fields
    return cls(moment) if zone is None else cls(moment).tz_localize("UTC").tz_convert(_zone(*zone))


TIMESTAMP = Adapter("pandas", "Timestamp", lambda value: (value.to_datetime64(), _zone_fields(value.tz)), _timestamp)
TIMEDELTA = Adapter("pandas", "Timedelta", lambda value: value.to_timedelta64(), lambda cls, span: cls(span))
NOT_A_TIME = Adapter("pandas", "NaTType", lambda _: None, lambda *_: importlib.import_module("pandas").NaT)
