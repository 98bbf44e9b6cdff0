"""Get or decode: joins the guard and the records, and turns a miss into a record."""
