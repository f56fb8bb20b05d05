"""Raw log lines to templates, times and layouts."""
