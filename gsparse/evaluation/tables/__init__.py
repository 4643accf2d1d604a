"""Tables, figures and reports, each a pure function of the files in a results folder."""
