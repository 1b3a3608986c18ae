-- A log in which a click is a second row with its view's id, to one row for each view. In the file's folder:
--
--   ctr train events.sql --label click -o model.ctr
--
-- If a view is told by several columns, such as a request and an ad, compare them all.
WITH events AS (FROM read_csv('events.csv', all_varchar = true))
SELECT
    EXISTS (
        FROM events AS clicks
        WHERE clicks.event = 'click' AND clicks.impression_id = views.impression_id
    ) AS click,
    views.* EXCLUDE (event)
FROM events AS views
WHERE views.event = 'view'
ORDER BY views.impression_id
