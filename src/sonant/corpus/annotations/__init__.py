"""Files that time the speech in a longer recording: subtitles, STM, TextGrid and ELAN."""
