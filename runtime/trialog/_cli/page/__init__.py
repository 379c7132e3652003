"""The HTML page of `trialog report`. Only this package needs the `report` extra."""
