"""Files and pages for people: tables, figures, the terminal and report.html."""
