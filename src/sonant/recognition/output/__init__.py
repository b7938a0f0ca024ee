"""Writing transcripts and alignments as text, subtitles, annotation files or clips."""
