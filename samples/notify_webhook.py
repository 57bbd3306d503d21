#!/usr/bin/env python3
"""Posts gpulaunch's events to a chat, through the incoming webhook whose URL is in WEBHOOK_URL.

    export WEBHOOK_URL=https://chat.example/hooks/...
    gpulaunch --notify samples/notify_webhook.py train.py

Slack and Mattermost read the field "text". For Discord, set WEBHOOK_FIELD=content.
The URL is a password, so it is not on the command line, which other users can see.
"""

from __future__ import annotations

import http.client
import json
import os
import sys
import urllib.request
from typing import Any

SECONDS_TO_POST = 8  # gpulaunch ends the command after 10


def message(job: dict[str, Any]) -> str:
    """The summary holds the job's own words, which must not mention a channel or make a link."""
    text = f"{job['summary']}\nMore: gpulaunch show {job['id']}"
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return escaped.replace("@", "@\N{ZERO WIDTH SPACE}")


def main() -> None:
    url = os.environ.get("WEBHOOK_URL", "").strip()
    if not url.startswith(("https://", "http://")):
        sys.exit("set WEBHOOK_URL to the address of your chat's incoming webhook")
    body = {os.environ.get("WEBHOOK_FIELD", "text"): message(json.load(sys.stdin.buffer))}
    headers = {"Content-Type": "application/json", "User-Agent": "gpulaunch-sample"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        urllib.request.urlopen(request, timeout=SECONDS_TO_POST).close()
    except OSError as error:
        sys.exit(f"the message was not posted: {error}")
    except (ValueError, http.client.HTTPException):  # their texts can hold the URL
        sys.exit("the message was not posted: check WEBHOOK_URL")


if __name__ == "__main__":
    main()
