"""From a recording to a transcript: cutting at pauses, retries, subtitles. It knows no family."""
