"""The template, style and scripts of the report, which html_report.py joins into one page."""
