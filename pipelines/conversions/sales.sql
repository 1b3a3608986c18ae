-- One row for each clicked impression, with the time of its first sale, or none if there has been none yet.
-- The latest rows stay: training allows for the sales that they have yet to get.
SELECT
    (
        SELECT min(sales.time) FROM 'sales.csv' AS sales
        WHERE sales.impression_id = shown.impression_id AND sales.time >= shown.time
    ) AS converted_at,
    shown.* EXCLUDE (impression_id)
FROM 'impressions.csv' AS shown
WHERE EXISTS (
    FROM 'clicks.csv' AS clicks
    WHERE clicks.impression_id = shown.impression_id
      AND clicks.time BETWEEN shown.time AND shown.time + INTERVAL 30 MINUTE
)
ORDER BY shown.time, shown.impression_id
