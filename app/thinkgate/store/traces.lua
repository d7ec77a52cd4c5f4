-- Every operation on traces in Redis. ARGV[1] names the operation, and the rest are its arguments.
-- `ages`, `by_owner` and `by_name` are sorted by text, and a trace's key sorts by its time.
local size, documents, summaries, labels, ages, by_owner, by_name, deleted_replies = unpack(KEYS)
local call = redis.call
local SWEEP_BATCH = 100

-- Calls `change` with each sorted set that lists the trace, and its entry there.
local function each_entry(key, change)
  local owner, request_id, reply_id = unpack(cjson.decode(call('HGET', labels, key)))
  change(ages, key)
  change(by_owner, owner .. '\0' .. key)
  for _, name in ipairs({key, request_id, reply_id}) do
    if name ~= '' then change(by_name, name .. '\0' .. owner .. '\0' .. key) end
  end
end

local function remove(key)
  if call('HEXISTS', labels, key) == 0 then return end
  each_entry(key, function(set, entry) call('ZREM', set, entry) end)
  call('DECRBY', size, call('HSTRLEN', documents, key) + call('HSTRLEN', summaries, key))
  for _, hash in ipairs({documents, summaries, labels}) do call('HDEL', hash, key) end
end

local function key_in(entry)
  return string.match(entry, '[%w_]+$')
end

local operations = {}

function operations.save(key, owner, request_id, reply_id, summary, document)
  if call('ZSCORE', deleted_replies, reply_id) then return end
  if call('HSETNX', documents, key, document) == 0 then return end
  call('HSET', summaries, key, summary)
  call('HSET', labels, key, cjson.encode({owner, request_id, reply_id}))
  call('INCRBY', size, #document + #summary)
  each_entry(key, function(set, entry) call('ZADD', set, 0, entry) end)
end

function operations.keys(name, owner)
  local start = owner and name .. '\0' .. owner or name
  local found = call('ZREVRANGEBYLEX', by_name, '(' .. start .. '\1', '[' .. start .. '\0', 'LIMIT', 0, 100)
  for at, entry in ipairs(found) do found[at] = key_in(entry) end
  return found
end

function operations.document(key)
  return call('HGET', documents, key)
end

function operations.summaries(owner, since, before, limit)
  local start = owner .. '\0'
  local found = call('ZREVRANGEBYLEX', by_owner, '(' .. start .. before, '[' .. start .. since, 'LIMIT', 0, limit)
  for at, entry in ipairs(found) do found[at] = {key_in(entry), call('HGET', summaries, key_in(entry))} end
  return found
end

-- A full Redis lets a script add something only if its first write was a removal.
function operations.delete(reply_id, now, marks_since)
  call('ZREMRANGEBYSCORE', deleted_replies, '-inf', '(' .. marks_since)
  call('ZADD', deleted_replies, now, reply_id)
  for _, entry in ipairs(call('ZRANGEBYLEX', by_name, '[' .. reply_id .. '\0', '(' .. reply_id .. '\1')) do
    local key = key_in(entry)
    local _, _, own_reply_id = unpack(cjson.decode(call('HGET', labels, key)))
    if own_reply_id == reply_id then remove(key) end -- and not a request that was given the same id
  end
end

function operations.sweep(since, max_bytes)
  for _ = 1, SWEEP_BATCH do
    local surplus = call('ZCARD', ages) > 1 and tonumber(call('GET', size) or 0) > tonumber(max_bytes)
    local key = call('ZRANGEBYLEX', ages, '-', surplus and '+' or '(' .. since, 'LIMIT', 0, 1)[1]
    if not key then return 0 end
    remove(key)
    call('ZREM', ages, key)
  end
  return 1
end

return operations[ARGV[1]](unpack(ARGV, 2))
