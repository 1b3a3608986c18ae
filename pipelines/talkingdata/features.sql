-- Gaps and distinct counts over both files, for the rows of one: run.sh sets the variable `part`.
-- The gap to the next click looks ahead. A competition allows that; a live model could not know it.
WITH clicks AS (
    SELECT 'train' AS part, row_number() OVER () AS click_id, * EXCLUDE (attributed_time) FROM 'train.csv'
    UNION ALL BY NAME
    SELECT 'test' AS part, * FROM 'test.csv'
)
SELECT
    click_id, is_attributed, click_time, ip, app, device, os, channel,
    epoch(lead(click_time) OVER same_app - click_time) AS seconds_to_next_click,
    epoch(click_time - lag(click_time) OVER same_app) AS seconds_since_last_click,
    count(*) OVER (PARTITION BY ip, date_trunc('hour', click_time)) AS clicks_this_hour,
    count(DISTINCT app) OVER (PARTITION BY ip) AS apps,
    count(DISTINCT channel) OVER (PARTITION BY ip) AS channels
FROM clicks
WINDOW same_app AS (PARTITION BY ip, app, device, os ORDER BY click_time, part DESC, click_id)
QUALIFY part = getvariable('part')
ORDER BY click_id
