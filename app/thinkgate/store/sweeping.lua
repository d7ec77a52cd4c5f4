-- Keeps Redis within its retention and its size, for responses and traces alike. It is put in front of each script.
--
-- When there is too much, the owner who holds most loses its oldest record, so no owner can push out a smaller one.
-- `holdings` is a sorted set with each owner's share. `counted` is the set of all that those shares include.
-- What was stored without being counted is found by a scan of `ages`, a little at a time, which `scan` keeps its place in.
local call = redis.call
local size, ages, holdings, counted, scan = unpack(KEYS)
local OWN_KEYS = 6 -- where the script's own keys begin
local SWEEP_BATCH = 100

-- Says whether it was not counted yet.
local function charge(owner, name, bytes)
  if call('SADD', counted, name) == 0 then return false end
  call('ZINCRBY', holdings, bytes, owner)
  return true
end

local function refund(owner, name, bytes)
  if call('SREM', counted, name) == 1 then call('ZINCRBY', holdings, 0 - bytes, owner) end
end

-- `by_owner` is sorted by text, and each entry begins with its owner and a NUL.
local function first_entry_of(owner, by_owner)
  return call('ZRANGEBYLEX', by_owner, '[' .. owner .. '\0', '(' .. owner .. '\1', 'LIMIT', 0, 1)[1]
end

local function is_too_large(max_bytes)
  return tonumber(call('GET', size) or 0) > tonumber(max_bytes)
end

-- `records` has the script's own functions. The result is whether more may be left, and whose records were evicted.
local function sweep(records, since, max_bytes)
  local expired = records.expired(since)
  for _, id in ipairs(expired) do records.remove(id) end
  if #expired == SWEEP_BATCH then return {1, {}} end

  if records.has_uncounted() then
    local cursor, found = unpack(call('ZSCAN', ages, call('GET', scan) or 0, 'COUNT', SWEEP_BATCH))
    call('DEL', scan) -- a full Redis refuses a script whose first write is not a removal
    for at = 1, #found, 2 do records.count(found[at]) end
    if cursor ~= '0' then
      call('SET', scan, cursor)
      return {1, {}}
    end
  end

  local newest = call('ZRANGE', ages, -1, -1)[1]
  local evicted_from = {}
  for _ = 1, SWEEP_BATCH do
    local largest = call('ZRANGE', holdings, -1, -1)[1]
    if not (largest and is_too_large(max_bytes)) then return {0, evicted_from} end
    local oldest = records.oldest_of(largest)
    if not oldest then
      call('ZREM', holdings, largest)
    elseif oldest == newest then
      return {0, evicted_from}
    else
      records.remove(oldest)
      table.insert(evicted_from, largest)
    end
  end
  return {1, evicted_from}
end
