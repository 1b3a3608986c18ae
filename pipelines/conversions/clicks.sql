-- One row for each impression, and whether it was clicked within half an hour.
SELECT
    EXISTS (
        FROM 'clicks.csv' AS clicks
        WHERE clicks.impression_id = shown.impression_id
          AND clicks.time BETWEEN shown.time AND shown.time + INTERVAL 30 MINUTE
    ) AS click,
    shown.* EXCLUDE (impression_id)
FROM 'impressions.csv' AS shown
-- The last half hour's clicks have yet to come.
WHERE shown.time <= (SELECT max(time) FROM 'impressions.csv') - INTERVAL 30 MINUTE
ORDER BY shown.time, shown.impression_id
