-- Rows that list the candidates shown and those clicked, to one row for each candidate. In the file's folder:
--
--   ctr train candidates.sql --label click --group impression_id -o model.ctr
--
-- If a list is text, split it first: string_split(shown, ' '). If each candidate carries its label, as in
-- MIND's "N12-0 N7-1", select split_part(item, '-', 1) AS item and split_part(item, '-', 2) AS click.
SELECT * EXCLUDE (shown, clicked), coalesce(list_contains(clicked, item), false) AS click
FROM (SELECT *, unnest(shown) AS item FROM 'requests.parquet')
